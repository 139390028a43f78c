//! A report as paragraphs and tables, independent of its output format. `Display` renders it for a
//! terminal, `markdown` as Markdown, and `Serialize` as the JSON that the HTML report draws.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;
use textwrap::core::display_width;

use crate::text::cell;

/// The width of a terminal report, in columns.
const WIDTH: usize = 100;

/// A report: sections of paragraphs and tables.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Page(Vec<Section>);

/// Blocks that belong together. A terminal shows no title, but a blank line.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Section {
    pub(crate) title: &'static str,
    pub(crate) blocks: Vec<Block>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Block {
    /// Text, in which backticks mark code.
    Paragraph(String),
    Table(Table),
    /// Lines of Rust.
    Code(String),
}

/// Rows of text under a header.
#[derive(Clone, Debug, Serialize)]
pub struct Table {
    pub(crate) columns: Vec<Column>,
    pub(crate) rows: Vec<Row>,
}

/// A table's column, with its width in a terminal.
#[derive(Clone, Debug, Serialize)]
pub struct Column {
    title: String,
    width: usize,
    pub(crate) is_name: bool,
}

/// A table's row. It may have fewer cells than there are columns.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Row {
    /// How far its first cell is indented.
    pub depth: usize,
    /// The cells, from the left.
    pub cells: Vec<String>,
    /// Text that follows the last cell.
    pub note: String,
}

impl Page {
    /// Begins a section. One that gets no block is not shown.
    pub fn section(&mut self, title: &'static str) -> &mut Self {
        self.0.pop_if(|last| last.blocks.is_empty());
        let blocks = Vec::new();
        self.0.push(Section { title, blocks });
        self
    }

    /// Adds a paragraph.
    pub fn paragraph(&mut self, text: impl Into<String>) -> &mut Self {
        self.add(Block::Paragraph(text.into()))
    }

    /// Adds lines of Rust.
    pub(crate) fn code(&mut self, code: &str) -> &mut Self {
        self.add(Block::Code(code.trim_end().to_owned()))
    }

    /// Adds a table.
    pub fn table(&mut self, table: Table) -> &mut Self {
        self.add(Block::Table(table))
    }

    fn add(&mut self, block: Block) -> &mut Self {
        if self.0.is_empty() {
            self.section("");
        }
        if let Some(section) = self.0.last_mut() {
            section.blocks.push(block);
        }
        self
    }

    pub(crate) fn sections(&self) -> impl Iterator<Item = &Section> {
        self.0.iter().filter(|section| !section.blocks.is_empty())
    }
}

impl Display for Page {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (index, section) in self.sections().enumerate() {
            if index > 0 {
                writeln!(f)?;
            }
            section.blocks.iter().try_for_each(|block| match block {
                Block::Paragraph(text) => paragraph(f, text),
                Block::Table(table) => table.fmt(f),
                Block::Code(code) => code
                    .lines()
                    .try_for_each(|line| writeln!(f, "  {}", cell::printable(line))),
            })?;
        }
        Ok(())
    }
}

impl Column {
    /// A column of users' text, which is left-aligned and truncated to fit.
    pub fn names(title: impl Into<String>, width: usize) -> Self {
        Self {
            title: title.into(),
            width,
            is_name: true,
        }
    }

    /// A column of figures, which are right-aligned.
    pub fn figures(title: impl Into<String>, width: usize) -> Self {
        Self {
            is_name: false,
            ..Self::names(title, width)
        }
    }
}

impl Table {
    /// A table with the column `first`, followed by columns of figures with these titles and
    /// widths.
    pub fn new<'a>(first: Column, figures: impl IntoIterator<Item = (&'a str, usize)>) -> Self {
        let figures = figures.into_iter();
        let figures = figures.map(|(title, width)| Column::figures(title, width));
        Self::of(std::iter::once(first).chain(figures))
    }

    /// A table with any columns.
    pub fn of(columns: impl IntoIterator<Item = Column>) -> Self {
        Self {
            columns: columns.into_iter().collect(),
            rows: Vec::new(),
        }
    }

    /// Adds a row.
    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) -> &mut Row {
        let (index, cells) = (self.rows.len(), cells.into_iter().collect());
        self.rows.push(Row {
            cells,
            ..Row::default()
        });
        &mut self.rows[index]
    }

    /// Makes each column as wide as its cells, and one of names no wider than it was.
    pub fn fit_columns(&mut self) {
        for (index, column) in self.columns.iter_mut().enumerate() {
            let cells = self.rows.iter().filter_map(|row| row.cells.get(index));
            let widths = cells
                .chain([&column.title])
                .map(|text| display_width(&cell::printable(text)));
            let widest = widths.max().unwrap_or(0);
            column.width = if column.is_name {
                widest.min(column.width)
            } else {
                widest + 1
            };
        }
    }

    pub(crate) fn header(&self) -> Row {
        let titles = self.columns.iter().map(|column| column.title.clone());
        Row {
            cells: titles.collect(),
            ..Row::default()
        }
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for row in std::iter::once(&self.header()).chain(&self.rows) {
            let (mut indent, mut line) = (2 * row.depth, String::new());
            for (column, text) in self.columns.iter().zip(&row.cells) {
                // Only the first cell is indented.
                let (indent, width) = (std::mem::take(&mut indent), column.width);
                line += &match column.is_name {
                    true => " ".repeat(indent) + &cell::name(text, width.saturating_sub(indent)),
                    false => format!("{:>width$}", cell::printable(text)),
                };
                line.push(' ');
            }
            line.pop();
            line = format!("{line}  {}", cell::printable(&row.note));
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

/// Writes `text` wrapped to the width of a report, with its control characters escaped.
pub fn paragraph(f: &mut Formatter<'_>, text: &str) -> fmt::Result {
    let options = textwrap::Options::new(WIDTH)
        .subsequent_indent("  ")
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    writeln!(f, "{}", textwrap::fill(&cell::printable(text), options))
}
