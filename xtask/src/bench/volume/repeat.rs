//! Makes a long recording from a short one, much sooner than the simulator could.

use std::path::Path;

use anyhow::Result;

use super::query;

/// The tables that grow with the dispatches.
const TABLES: [&str; 5] = ["event", "kernel_dispatch", "sample", "region", "pmc_event"];

/// Lets all that happened in a recording happen so many `times`, one after another.
pub fn repeat(file: &Path, times: u64) -> Result<()> {
    let set = query(file, "select value from rocpd_metadata where tag = 'uuid'")?;
    let last_id = |table: &str| {
        query(
            file,
            &format!("select ifnull(max(id), 0) from rocpd_{table}"),
        )
    };
    let events = last_id("event")?;
    let stacks = query(file, "select max(stack_id) from rocpd_event")?;
    let duration = query(
        file,
        "select max(end) - min(start) from rocpd_kernel_dispatch",
    )?;
    let mut script = "pragma journal_mode = off; pragma synchronous = off; begin;".to_owned();
    for table in TABLES {
        let rows = last_id(table)?;
        let table = format!("rocpd_{table}{set}");
        let shifted = |column: &str| match column {
            "id" => format!("x.id + lap.value * {rows}"),
            "event_id" | "dispatch_id" => format!("x.{column} + lap.value * {events}"),
            "stack_id" | "parent_stack_id" => {
                format!("x.{column} + sign(x.{column}) * lap.value * {stacks}")
            }
            "start" | "end" | "timestamp" => format!("x.{column} + lap.value * {duration}"),
            _ => format!("x.{column}"),
        };
        let columns = query(
            file,
            &format!("select name from pragma_table_info('{table}')"),
        )?;
        let columns = columns.lines().map(shifted).collect::<Vec<_>>().join(", ");
        // Given the table itself as their source, SQLite would write the new rows twice.
        script += &format!(
            "create temp table first as select * from {table};
             insert into {table} select {columns} from generate_series(1, {times} - 1) lap cross join first x;
             drop table first;"
        );
    }
    query(file, &(script + "commit")).map(drop)
}
