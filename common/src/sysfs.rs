//! Where the driver describes itself in sysfs.

/// The driver has a folder here for each process that has opened it, named by its pid on the host. Anyone may read it.
pub const DRIVER_PROCESSES: &str = "/sys/class/kfd/kfd/proc";
