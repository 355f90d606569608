//! Keeps other people's text from changing the shape of a message.

/// One line of at most `most` characters, with control characters escaped.
pub fn one_line(text: &str, most: usize) -> String {
    let mut line = String::new();
    let mut characters = text.trim_end().chars();
    for character in characters.by_ref().take(most) {
        if character.is_control() {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    if characters.next().is_some() {
        line.push_str("...");
    }
    line
}

/// `1 rank`, `2 ranks`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_stays_on_one_bounded_line() {
        assert_eq!(super::one_line("a\nb\x1b[2J%s é\n", 99), "a\\nb\\u{1b}[2J%s é");
        assert_eq!(super::one_line("abcdef", 3), "abc...");
    }
}
