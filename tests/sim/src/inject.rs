//! Faults that `--inject` asks for.

use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Memory,
    GpuHang,
    WaveTrap,
}

const NAMES: [(&str, Fault); 3] =
    [("memory-fault", Fault::Memory), ("gpu-hang", Fault::GpuHang), ("wave-trap", Fault::WaveTrap)];

/// `FAULT` or `FAULT=TEXT`. Each strikes once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Injection {
    fault: Fault,
    kernel: Option<String>,
}

impl FromStr for Injection {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, kernel) = text.split_once('=').map_or((text, None), |(name, kernel)| (name, Some(kernel)));
        let Some(&(_, fault)) = NAMES.iter().find(|(known, _)| *known == name) else {
            return Err(format!("the known faults are {}", NAMES.map(|(name, _)| name).join(", ")));
        };
        if kernel == Some("") {
            return Err("give part of a kernel's name after the =".into());
        }
        Ok(Self { fault, kernel: kernel.map(String::from) })
    }
}

/// The injections that have not struck yet.
pub struct Injector(pub Vec<Injection>);

impl Injector {
    /// The fault that strikes as `kernel` starts.
    pub fn at_dispatch(&mut self, kernel: &str) -> Option<Fault> {
        let position = self.0.iter().position(|injection| match &injection.kernel {
            Some(text) => kernel.contains(text),
            None => !kernel.starts_with("__amd_rocclr_"),
        })?;
        Some(self.0.remove(position).fault)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_fault_lists_the_known() {
        assert_eq!("fire".parse::<Injection>().unwrap_err(), "the known faults are memory-fault, gpu-hang, wave-trap");
        assert!("gpu-hang=".parse::<Injection>().is_err());
    }

    #[test]
    fn each_strikes_once_and_spares_the_runtime() {
        let mut injector = Injector(vec!["gpu-hang=step".parse().unwrap(), "memory-fault".parse().unwrap()]);
        assert_eq!(injector.at_dispatch("__amd_rocclr_copyBuffer"), None);
        assert_eq!(injector.at_dispatch("first"), Some(Fault::Memory));
        assert_eq!(injector.at_dispatch("first"), None);
        assert_eq!(injector.at_dispatch("_Z4stepv"), Some(Fault::GpuHang));
        assert_eq!(injector.at_dispatch("_Z4stepv"), None);
    }
}
