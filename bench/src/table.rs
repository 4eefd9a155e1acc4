//! Prints Markdown tables, a row as soon as it is measured.

/// Starts a table. The first column holds names, and the others figures.
pub fn heading(columns: &[impl AsRef<str>]) {
    println!();
    row(columns);
    println!("|---|{}", "--:|".repeat(columns.len() - 1));
}

pub fn row(cells: &[impl AsRef<str>]) {
    println!("| {} |", cells.iter().map(AsRef::as_ref).collect::<Vec<_>>().join(" | "));
}

/// A row of a name and its figures.
pub fn named_row(name: impl ToString, figures: impl IntoIterator<Item = String>) {
    row(&[name.to_string()].into_iter().chain(figures).collect::<Vec<_>>());
}
