//! The agent's one descriptor of the driver.
//!
//! Closing any descriptor of `/dev/kfd` takes away all of the process's record locks on it, by which it takes turns
//! with other processes. So counting and sampling share one, which closes when neither has it.

use crate::sync::lock;
use std::{
    fs::File,
    io,
    sync::{Arc, Mutex, Weak},
};

pub fn open() -> io::Result<Arc<File>> {
    static OPEN: Mutex<Weak<File>> = Mutex::new(Weak::new());
    let mut open = lock(&OPEN);
    if let Some(file) = open.upgrade() {
        return Ok(file);
    }
    let file = Arc::new(File::options().read(true).write(true).open("/dev/kfd")?);
    *open = Arc::downgrade(&file);
    Ok(file)
}
