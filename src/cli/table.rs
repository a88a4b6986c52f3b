//! The look of every table.

use comfy_table::{CellAlignment, Row, Table, TableComponent, presets};

/// The lines of a table before its first row: the titles, and a rule.
pub const HEADER_LINES: usize = 2;

/// The first `text_columns` columns are aligned left, and the rest right.
pub fn table(
    header: impl Into<Row>,
    text_columns: usize,
    rows: impl IntoIterator<Item = impl Into<Row>>,
) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_style(TableComponent::HeaderLines, '-');
    table.set_style(TableComponent::MiddleHeaderIntersections, ' ');
    table.set_header(header).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 0));
        if index >= text_columns {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    // The preset draws borders of spaces, which would indent every line.
    for border in [TableComponent::LeftBorder, TableComponent::LeftHeaderIntersection] {
        table.remove_style(border);
    }
    table.trim_fmt()
}

/// A bar `cells` characters long at a `share` of 1, to an eighth of a character.
pub fn bar(share: f32, cells: usize) -> String {
    const PARTS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];
    let eighths = (share.clamp(0.0, 1.0) * (8 * cells) as f32).round() as usize;
    "█".repeat(eighths / 8) + PARTS[eighths % 8]
}
