//! What differs between GPU architectures, by their `gfx` name.

/// These are the facts about one architecture that its GPUs do not report themselves.
#[derive(Clone, Copy)]
pub struct Architecture {
    /// A kernel's vector registers are divided into architectural and accumulation registers.
    pub has_accum_vgprs: bool,
    /// Every wave gets the same number of scalar registers, whatever its kernel asks for.
    pub has_fixed_sgprs: bool,
    /// Its counters are spelled `TCC_EA0_` in place of `TCC_EA_`.
    pub has_numbered_tcc_ea: bool,
    /// An LLVM from before the GPU was sold knows its instructions by this name.
    pub prototype: Option<&'static str>,
    /// The oldest driver, by the major and minor version of its PC sampling, in which host-trap
    /// sampling is safe.
    pub host_trap_since: (u32, u32),
    /// The oldest driver in which stochastic sampling is safe. It is `None` where we do not know the
    /// layout of the snapshots.
    pub stochastic_since: Option<(u32, u32)>,
    /// The PC of a stochastic sample may be past the instruction that the sample describes.
    pub stochastic_pc_may_be_past: bool,
}

const OTHER: Architecture = Architecture {
    has_accum_vgprs: false,
    has_fixed_sgprs: false,
    has_numbered_tcc_ea: false,
    prototype: None,
    host_trap_since: (0, 1),
    stochastic_since: None,
    stochastic_pc_may_be_past: false,
};

const GFX94X: Architecture = Architecture {
    has_accum_vgprs: true,
    has_numbered_tcc_ea: true,
    host_trap_since: (0, 3),
    stochastic_since: Some((1, 3)),
    ..OTHER
};

const GFX95X: Architecture = Architecture {
    host_trap_since: (1, 2),
    stochastic_since: Some((1, 4)),
    ..GFX94X
};

impl Architecture {
    /// Takes a name such as `gfx942`.
    pub fn of(target: &str) -> Self {
        match target {
            "gfx90a" => Self {
                has_accum_vgprs: true,
                ..OTHER
            },
            "gfx942" => Self {
                prototype: Some("gfx940"),
                ..GFX94X
            },
            "gfx950" => Self {
                stochastic_pc_may_be_past: true,
                ..GFX95X
            },
            _ if target.starts_with("gfx94") => GFX94X,
            _ if target.starts_with("gfx95") => GFX95X,
            _ if target.starts_with("gfx1") => Self {
                has_fixed_sgprs: true,
                ..OTHER
            },
            _ => OTHER,
        }
    }
}
