//! What the command's pictures share.

use svg::Document;
use svg::node::element::{Line, Rectangle, Text};

/// The width of a character, in the pictures' font.
pub const CHARACTER: f64 = 7.3;
pub const BLUE: &str = "#2b6cb0";
pub const RED: &str = "#c53030";

pub fn page(width: f64, height: f64) -> Document {
    Document::new()
        .set("width", width.ceil())
        .set("height", height.ceil())
        .set("font-family", "monospace")
        .set("font-size", 12)
        .add(rectangle((0.0, 0.0), (width.ceil(), height.ceil()), "white"))
}

pub fn text((x, y): (f64, f64), words: impl Into<String>) -> Text {
    Text::new(words).set("x", x).set("y", y)
}

pub fn line((x1, y1): (f64, f64), (x2, y2): (f64, f64), colour: &str) -> Line {
    Line::new().set("x1", x1).set("y1", y1).set("x2", x2).set("y2", y2).set("stroke", colour)
}

pub fn rectangle((x, y): (f64, f64), (width, height): (f64, f64), colour: &str) -> Rectangle {
    Rectangle::new().set("x", x).set("y", y).set("width", width).set("height", height).set("fill", colour)
}
