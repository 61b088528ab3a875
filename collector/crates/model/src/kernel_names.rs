//! Names a process's kernels by the addresses that packets give, from the code objects that it has loaded.

use std::{collections::HashMap, sync::Arc};

use crate::symbols::{AddressMap, Symbols};

/// This holds the symbols of the code objects that one process has loaded.
#[derive(Default)]
pub struct KernelNames {
    code: AddressMap<Code>,
    has_unread_code: bool,
}

struct Code {
    symbols: Arc<Symbols>,
    /// A name is demangled when it is first asked for.
    names: HashMap<u64, Arc<str>>,
}

/// This is the reason why an address has no name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unnamed {
    /// It is in no code object, like the runtime's own copy and fill kernels.
    OutsideCode,
    /// It is no kernel of the code object there, or may be in one that could not be read.
    Unknown,
}

impl KernelNames {
    /// A code object that could not be read has no `symbols`, and still takes the place of whatever was at its address.
    pub fn load(&mut self, load_delta: u64, symbols: Option<Arc<Symbols>>) {
        self.has_unread_code |= symbols.is_none();
        let symbols = symbols.unwrap_or_default();
        let size = symbols.size;
        let names = HashMap::new();
        self.code.insert(load_delta, size, Code { symbols, names });
    }

    /// Forgets the code objects at the highest addresses, until only `count` are left.
    pub fn truncate(&mut self, count: usize) {
        self.has_unread_code |= self.code.truncate(count);
    }

    pub fn at(&mut self, kernel_object: u64) -> Result<Arc<str>, Unnamed> {
        let (code, offset) = match self.code.get_mut(kernel_object) {
            Some(found) => found,
            None if self.has_unread_code => return Err(Unnamed::Unknown),
            None => return Err(Unnamed::OutsideCode),
        };
        if let Some(name) = code.names.get(&offset) {
            return Ok(name.clone());
        }
        let name = code.symbols.name_at(offset).ok_or(Unnamed::Unknown)?;
        code.names.insert(offset, name.clone());
        Ok(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn code(kernel: &str) -> Option<Arc<Symbols>> {
        let kernels = [(0x40, kernel.into())].into();
        Some(Arc::new(Symbols {
            size: 0x100,
            kernels,
        }))
    }

    #[test]
    fn code_that_is_gone_names_nothing() {
        let mut names = KernelNames::default();
        names.load(0x1000, code("old.kd"));
        names.load(0x2000, code("high.kd"));
        assert_eq!(names.at(0x1040), Ok("old".into()));
        assert_eq!(names.at(0x1080), Err(Unnamed::Unknown));
        assert_eq!(names.at(0x1140), Err(Unnamed::OutsideCode));

        names.load(0xf80, code("new.kd"));
        assert_eq!(names.at(0xfc0), Ok("new".into()));
        assert_eq!(names.at(0x1040), Err(Unnamed::Unknown));

        names.truncate(1);
        assert_eq!(names.at(0x2040), Err(Unnamed::Unknown));
        names.load(0xf80, None);
        assert_eq!(names.at(0xfc0), Err(Unnamed::Unknown));
    }
}
