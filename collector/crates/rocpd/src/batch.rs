//! Inserts many rows with one statement.
//!
//! rocpd's tables are `AUTOINCREMENT`, so every statement reads and writes `sqlite_sequence`. That costs
//! more than the row itself, unless many rows share it.

use std::{io::Write, ops::Range};

use rusqlite::{Result, types::ValueRef};
use serde::Serialize;

use crate::sql::Tables;

const ROWS_PER_STATEMENT: usize = 64;

/// Holds rows on their way into one table, which nothing else may insert into.
pub struct Batch {
    table: &'static str,
    insert_one: String,
    insert_many: String,
    values_per_row: usize,
    values: Vec<Value>,
    texts: Vec<u8>,
    last_id: i64,
}

enum Value {
    Null,
    Integer(i64),
    Real(f64),
    /// A part of `texts`.
    Text(Range<usize>),
}

impl Batch {
    /// `varying` names the columns that each row gives, in order. `fixed` are the same in all rows.
    pub fn new(table: &'static str, varying: &str, fixed: &[(&str, i64)]) -> Self {
        let (columns, values): (Vec<_>, Vec<_>) = (varying
            .split_whitespace()
            .map(|column| (column, "?".to_owned())))
        .chain(
            fixed
                .iter()
                .map(|&(column, value)| (column, value.to_string())),
        )
        .unzip();
        let row = format!("({})", values.join(","));
        // `OR FAIL` spares SQLite a journal for the statement. The writer rolls back on any error.
        let insert = |rows| {
            let rows = vec![row.as_str(); rows].join(",");
            format!(
                "INSERT OR FAIL INTO {table}{{set}} ({}) VALUES {rows}",
                columns.join(",")
            )
        };
        Self {
            table,
            insert_one: insert(1),
            insert_many: insert(ROWS_PER_STATEMENT),
            values_per_row: varying.split_whitespace().count(),
            values: Vec::new(),
            texts: Vec::new(),
            last_id: 0,
        }
    }

    pub fn integers(&mut self, values: impl IntoIterator<Item = i64>) -> &mut Self {
        self.values.extend(values.into_iter().map(Value::Integer));
        self
    }

    pub fn real(&mut self, value: f64) -> &mut Self {
        self.values.push(Value::Real(value));
        self
    }

    pub fn nulls(&mut self, count: usize) -> &mut Self {
        self.values.extend((0..count).map(|_| Value::Null));
        self
    }

    pub fn text(&mut self, value: impl std::fmt::Display) -> &mut Self {
        self.write_text(|texts| write!(texts, "{value}").expect("writing to memory succeeds"))
    }

    pub fn json(&mut self, value: &impl Serialize) -> &mut Self {
        self.write_text(|texts| {
            serde_json::to_writer(texts, value).expect("extdata has only string keys")
        })
    }

    fn write_text(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> &mut Self {
        let start = self.texts.len();
        write(&mut self.texts);
        self.values.push(Value::Text(start..self.texts.len()));
        self
    }

    /// The id that the next row will get. `AUTOINCREMENT` counts from 1, and reuses no id.
    pub fn next_id(&self) -> i64 {
        self.last_id + 1
    }

    /// Ends the row whose values were just given, and returns its id.
    pub fn end_row(&mut self, tables: Tables) -> Result<i64> {
        debug_assert!(
            self.values.len().is_multiple_of(self.values_per_row),
            "a row of {} is short",
            self.table
        );
        self.last_id += 1;
        if self.values.len() == self.values_per_row * ROWS_PER_STATEMENT {
            self.flush(tables)?;
        }
        Ok(self.last_id)
    }

    pub fn flush(&mut self, tables: Tables) -> Result<()> {
        if self.values.is_empty() {
            return Ok(());
        }
        let full = self.values.len() == self.values_per_row * ROWS_PER_STATEMENT;
        let mut statement = tables.prepare(if full {
            &self.insert_many
        } else {
            &self.insert_one
        })?;
        for values in self.values.chunks(statement.parameter_count()) {
            for (position, value) in (1_usize..).zip(values) {
                match value {
                    Value::Integer(integer) => statement.raw_bind_parameter(position, *integer),
                    Value::Null => statement.raw_bind_parameter(position, ValueRef::Null),
                    Value::Real(real) => statement.raw_bind_parameter(position, *real),
                    Value::Text(range) => statement
                        .raw_bind_parameter(position, ValueRef::Text(&self.texts[range.clone()])),
                }?;
            }
            statement.raw_execute()?;
        }
        debug_assert_eq!(tables.connection.last_insert_rowid(), self.last_id);
        self.values.clear();
        self.texts.clear();
        Ok(())
    }

    pub fn delete(&mut self, tables: Tables, ids: Range<i64>) -> Result<()> {
        self.flush(tables)?;
        tables.execute(
            &format!("DELETE FROM {}{{set}} WHERE id >= ? AND id < ?", self.table),
            (ids.start, ids.end),
        )
    }
}
