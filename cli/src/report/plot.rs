//! Plots the start-up times by the size of the step.

use super::summary::{Size, Summary, Times};
use crate::drawing::{BLUE, RED, line, page, rectangle, text};
use svg::{Document, Node};

const LEFT: f64 = 90.0;
const TOP: f64 = 60.0;
const HEIGHT: f64 = 240.0;
const CLASS: f64 = 110.0;
const BAR: f64 = 32.0;

pub fn draw(summary: &Summary) -> Document {
    let series = |size: &Size| [size.connected_ms, size.first_fence_ms];
    let longest = summary.sizes.iter().flat_map(series).flatten().map(|times| times.p95).max().unwrap_or(1);
    // The axis is logarithmic, from 1 ms on.
    let decades = longest.max(1).ilog10() + 1;
    let y_of = |time: f64| TOP + HEIGHT * (1.0 - time.max(1.0).log10() / f64::from(decades));
    let (right, bottom) = ((LEFT + CLASS * summary.sizes.len() as f64).max(560.0), TOP + HEIGHT);

    let mut plot = page(right + 20.0, bottom + 50.0);
    plot.append(text((10.0, 20.0), "Start-up: the median, and a line up to the 95th percentile"));
    plot.append(text((LEFT, 42.0), "all connected").set("fill", BLUE));
    plot.append(text((LEFT + 130.0, 42.0), "first fence").set("fill", RED));
    plot.append(text((LEFT, bottom + 38.0), "Ranks in the step"));
    for time in (0..=decades).map(|power| 10f64.powi(power as i32)) {
        plot.append(line((LEFT, y_of(time)), (right, y_of(time)), "lightgrey"));
        plot.append(text((LEFT - 8.0, y_of(time) + 4.0), format!("{time} ms")).set("text-anchor", "end"));
    }
    for (place, size) in summary.sizes.iter().enumerate() {
        let middle = LEFT + CLASS * (place as f64 + 0.5);
        plot.append(text((middle, bottom + 18.0), &size.ranks).set("text-anchor", "middle"));
        for (times, (x, colour)) in series(size).into_iter().zip([(middle - BAR, BLUE), (middle, RED)]) {
            let Some(Times { median, p95, .. }) = times else { continue };
            let (top, centre) = (y_of(median as f64), x + BAR / 2.0);
            plot.append(rectangle((x, top), (BAR, bottom - top), colour));
            plot.append(line((centre, top), (centre, y_of(p95 as f64)), "black"));
        }
    }
    plot
}
