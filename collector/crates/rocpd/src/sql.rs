//! Access to one table set, and the conversions that make any value storable.

use std::borrow::Cow;

use rusqlite::{
    CachedStatement, Connection, OptionalExtension, Params, Result, Row, types::FromSql,
};

/// Far above any real name or command line, and far below what SQLite refuses.
const MAX_TEXT_BYTES: usize = 1 << 20;

/// Runs SQL in which `{set}` stands for the suffix of a table set.
#[derive(Clone, Copy)]
pub struct Tables<'a> {
    pub connection: &'a Connection,
    pub suffix: &'a str,
}

impl<'a> Tables<'a> {
    pub fn prepare(self, sql: &str) -> Result<CachedStatement<'a>> {
        self.connection
            .prepare_cached(&sql.replace("{set}", self.suffix))
    }

    pub fn execute(self, sql: &str, params: impl Params) -> Result<()> {
        self.prepare(sql)?.execute(params).map(drop)
    }

    /// Returns the id of the new row.
    pub fn insert(self, sql: &str, params: impl Params) -> Result<i64> {
        self.prepare(sql)?.insert(params)
    }

    /// The first column of the first row, if there is a row.
    pub fn find<T: FromSql>(self, sql: &str, params: impl Params) -> Result<Option<T>> {
        self.prepare(sql)?
            .query_row(params, |row| row.get(0))
            .optional()
    }
}

/// SQLite's integers are signed. Addresses and ids keep their bits, as in AMD's files.
pub fn bits(value: u64) -> i64 {
    value.cast_signed()
}

/// Times keep their order instead.
pub fn time(value: u64) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

/// A start and an end as they are stored: in range and in order, so that no duration is negative.
pub fn span(start: u64, end: u64) -> (i64, i64) {
    (time(start), time(end.max(start)))
}

pub fn bounded(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}

/// A text column of a file that anything may have written: it can be NULL, or not UTF-8.
pub fn text<'a>(row: &'a Row, column: usize) -> Result<Cow<'a, str>> {
    let bytes = row.get_ref(column)?.as_bytes().unwrap_or_default();
    // The strict check is several times faster than the lossy one.
    Ok(str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed))
}
