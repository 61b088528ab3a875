use std::io::Write;

use tempfile::NamedTempFile;

/// For the parsers that take a path.
pub fn file_of(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file
}
