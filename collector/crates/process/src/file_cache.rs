//! Shares what has been read from a file among all the processes that have loaded that file.

use std::{
    collections::HashMap,
    fs::File,
    io,
    os::unix::fs::MetadataExt,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

/// A key names a position in one version of a file, whatever path led to it.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub struct FileKey {
    device: u64,
    inode: u64,
    ctime: i64,
    ctime_nsec: i64,
    offset: u64,
}

impl FileKey {
    pub fn new(file: &File, offset: u64) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            ctime: metadata.ctime(),
            ctime_nsec: metadata.ctime_nsec(),
            offset,
        })
    }
}

/// The cache holds a value only for as long as something else does. It is never locked while a file
/// is read, as a read may block.
pub struct FileCache<T>(Mutex<HashMap<FileKey, Weak<T>>>);

impl<T> Default for FileCache<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> FileCache<T> {
    /// A failure is not kept. Threads that ask at once may each read, as none waits for another.
    pub fn get_or_read<E>(
        &self,
        key: FileKey,
        read: impl FnOnce() -> Result<T, E>,
    ) -> Result<Arc<T>, E> {
        if let Some(value) = self.lock().get(&key).and_then(Weak::upgrade) {
            return Ok(value);
        }
        let value = Arc::new(read()?);
        insert(&mut self.lock(), key, &value);
        Ok(value)
    }

    /// Threads that ask at once all get the same value, which one of them can then fill in.
    pub fn get_or_default(&self, key: FileKey) -> Arc<T>
    where
        T: Default,
    {
        let mut entries = self.lock();
        let value = entries
            .get(&key)
            .and_then(Weak::upgrade)
            .unwrap_or_default();
        insert(&mut entries, key, &value);
        value
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<FileKey, Weak<T>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn insert<T>(entries: &mut HashMap<FileKey, Weak<T>>, key: FileKey, value: &Arc<T>) {
    entries.retain(|_, value| value.strong_count() > 0);
    entries.insert(key, Arc::downgrade(value));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_shared_for_as_long_as_it_is_held() {
        let file = tempfile::tempfile().unwrap();
        let key = |offset| FileKey::new(&file, offset).unwrap();
        let cache = FileCache::<u32>::default();
        assert_eq!(cache.get_or_read(key(0), || Err(())), Err(()));
        let held = cache.get_or_read(key(0), || Ok::<_, ()>(7)).unwrap();
        assert_eq!(cache.get_or_read(key(0), || Err(())), Ok(Arc::new(7)));
        assert_eq!(*cache.get_or_default(key(0)), 7);
        assert_eq!(*cache.get_or_default(key(4096)), 0);
        drop(held);
        assert_eq!(*cache.get_or_default(key(0)), 0);
    }
}
