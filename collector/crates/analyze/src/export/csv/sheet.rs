//! One CSV file, quoted as rocprofv3 does: all text, and no number.

use std::{
    fs::File,
    io::{BufWriter, Write},
    path::{Path, PathBuf},
};

use anyhow::Result;

/// Holds one value of a row, whose type decides whether it is quoted.
#[derive(Clone, Copy)]
pub enum Cell<'a> {
    Text(&'a str),
    Integer(i128),
    Real(f64),
}

/// Writes one CSV file, which is created with its first row.
pub struct Sheet {
    path: PathBuf,
    /// Names, with spaces between them.
    header: &'static str,
    file: Option<BufWriter<File>>,
}

impl Sheet {
    pub fn new(folder: &Path, name: &str, header: &'static str) -> Self {
        Self {
            path: folder.join(format!("{name}.csv")),
            header,
            file: None,
        }
    }

    /// Creates the file even if no row follows.
    pub fn open(&mut self) -> Result<&mut BufWriter<File>> {
        Ok(match &mut self.file {
            Some(file) => file,
            none => {
                let file = none.insert(crate::export::create(&self.path)?);
                write_row(file, self.header.split_whitespace().map(Cell::Text))?;
                file
            }
        })
    }

    pub fn row<'a>(&mut self, cells: impl IntoIterator<Item = Cell<'a>>) -> Result<()> {
        write_row(self.open()?, cells)
    }

    pub fn finish(self) -> Result<()> {
        Ok(self.file.map_or(Ok(()), |mut file| file.flush())?)
    }
}

fn write_row<'a>(file: &mut impl Write, cells: impl IntoIterator<Item = Cell<'a>>) -> Result<()> {
    for (position, cell) in cells.into_iter().enumerate() {
        file.write_all(if position > 0 { b"," } else { b"" })?;
        match cell {
            Cell::Text(text) => write_text(file, text)?,
            Cell::Integer(integer) => write_integer(file, integer)?,
            // Most counters are whole numbers, and those are much quicker to print.
            Cell::Real(real)
                if real.fract() == 0.0 && real.is_sign_positive() && real < u64::MAX as f64 =>
            {
                write_integer(file, real as u64)?;
                file.write_all(b".000000")?;
            }
            Cell::Real(real) => write!(file, "{real:.6}")?,
        }
    }
    Ok(file.write_all(b"\n")?)
}

fn write_integer(file: &mut impl Write, integer: impl itoa::Integer) -> std::io::Result<()> {
    file.write_all(itoa::Buffer::new().format(integer).as_bytes())
}

/// A spreadsheet runs what starts like a formula, even in quotes, unless an apostrophe comes first.
/// A terminal acts on control characters, and many readers stop at a NUL or a line's end.
fn write_text(file: &mut impl Write, text: &str) -> std::io::Result<()> {
    let is_formula = text
        .trim_start_matches(|c: char| c.is_whitespace() || c.is_control())
        .starts_with(['=', '+', '-', '@']);
    file.write_all(if is_formula { b"\"'" } else { b"\"" })?;
    if text
        .bytes()
        .all(|byte| matches!(byte, b' '..=b'~') && byte != b'"')
    {
        file.write_all(text.as_bytes())?;
    } else {
        file.write_all(
            text.replace('"', "\"\"")
                .replace(char::is_control, " ")
                .as_bytes(),
        )?;
    }
    file.write_all(b"\"")
}

impl<'a> From<&'a str> for Cell<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text)
    }
}

impl<'a> From<&'a String> for Cell<'a> {
    fn from(text: &'a String) -> Self {
        Self::Text(text)
    }
}

impl From<i64> for Cell<'_> {
    fn from(integer: i64) -> Self {
        Self::Integer(integer.into())
    }
}

impl From<u64> for Cell<'_> {
    fn from(integer: u64) -> Self {
        Self::Integer(integer.into())
    }
}

impl From<f64> for Cell<'_> {
    fn from(real: f64) -> Self {
        Self::Real(real)
    }
}

/// An array of cells, from values of any of their types.
macro_rules! cells {
    ($($value:expr),* $(,)?) => { [$($crate::export::csv::sheet::Cell::from($value)),*] };
}
pub(super) use cells;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_numbers_are_printed_like_any_real() {
        for real in [
            0.0,
            -0.0,
            1.0,
            -3.0,
            17.5,
            1e19,
            u64::MAX as f64,
            1e30,
            f64::INFINITY,
            f64::NAN,
        ] {
            let mut line = Vec::new();
            write_row(&mut line, [Cell::Real(real)]).unwrap();
            assert_eq!(String::from_utf8(line).unwrap(), format!("{real:.6}\n"));
        }
    }
}
