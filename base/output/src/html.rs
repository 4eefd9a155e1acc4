//! Pages that need no other file. Names from a binary can neither add markup nor reorder a line.

use minijinja::{Environment, HtmlEscape, UndefinedBehavior, Value};

use crate::printable;

/// Makes `text` safe between tags and in a quoted attribute.
pub fn escape(text: &str) -> String {
    HtmlEscape(&printable(text)).to_string()
}

/// Fills in a Jinja template, and escapes every value.
pub fn render(template: &str, values: Value) -> Result<String, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_formatter(|output, state, value| match value.as_str() {
        Some(text) => minijinja::escape_formatter(output, state, &Value::from(printable(text))),
        None => minijinja::escape_formatter(output, state, value),
    });
    environment.render_named_str("page.html", template, values)
}

#[cfg(test)]
mod tests {
    #[test]
    fn values_stay_text() {
        let name = "<b>\u{202e}\"";
        let page = super::render("<p>{{ name }}</p>", minijinja::context! { name }).unwrap();
        assert_eq!(page, r"<p>&lt;b&gt;\u{202e}&quot;</p>");
        assert_eq!(page, format!("<p>{}</p>", super::escape(name)));
    }
}
