//! Draws the stacks' trees. A bar gives each branch's share of the ranks, and is red where few take it.

use super::report::StepReport;
use crate::drawing::{BLUE, CHARACTER, RED, line, page, rectangle, text};
use svg::{Document, Node, node::element::Group};

const ROW: f64 = 18.0;
const INDENT: f64 = 14.0;
const BAR: f64 = 80.0;
/// Where the counts end, and where the tree begins.
const COUNTS: f64 = BAR + 80.0;
const TREE: f64 = COUNTS + 16.0;
/// A branch is odd if no more than one rank in this many takes it.
const ODD: usize = 4;

pub fn of_stacks(steps: &[StepReport]) -> Document {
    let (mut drawing, mut width, mut y) = (Group::new(), 400.0_f64, 0.0);
    for (step, stacks) in steps.iter().filter_map(|step| Some((step, step.stacks.as_ref()?))) {
        let total: usize = stacks.rows.iter().filter(|row| row.depth == 0).map(|row| row.count).sum();
        y += 1.5 * ROW;
        drawing.append(
            text((10.0, y), format!("Step {}.{}: {total} ranks", step.label, step.step))
                .set("font-weight", "bold"),
        );
        let mut ancestors = Vec::new();
        for row in &stacks.rows {
            y += ROW;
            let (x, colour) =
                (TREE + INDENT * row.depth as f64, if row.count * ODD <= total { RED } else { BLUE });
            ancestors.truncate(row.depth);
            if let Some(parent) = ancestors.last() {
                let corner = (x - INDENT + 4.0, y - 4.0);
                drawing.append(line((corner.0, parent + 4.0), corner, "grey"));
                drawing.append(line(corner, (x - 2.0, corner.1), "grey"));
            }
            ancestors.push(y);
            let share = (BAR * row.count as f64 / total as f64).max(2.0);
            drawing.append(rectangle((10.0, y - 10.0), (share, 11.0), colour));
            drawing.append(text((COUNTS, y), row.count.to_string()).set("text-anchor", "end"));
            drawing.append(text((x, y), &row.label));
            let after_label = x + CHARACTER * (row.label.chars().count() + 2) as f64;
            drawing.append(text((after_label, y), &row.ends).set("fill", colour));
            width = width.max(after_label + CHARACTER * (row.ends.chars().count() + 2) as f64);
        }
    }
    page(width, y + ROW).add(drawing)
}
