//! Foreign structures.

/// Declares C structures of another party's interface, each with the size that it has there.
macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident[$size:literal] { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, zerocopy::FromBytes, zerocopy::Immutable, zerocopy::IntoBytes)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
        const _: () = assert!(size_of::<$name>() == $size);
    )*};
}

pub(crate) use layouts;
