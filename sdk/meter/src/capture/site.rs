//! How a layer call describes itself. The attribute's expansion builds a [`Site`], and the worker
//! later uses it to decide which layer the call belongs to.

use crate::memory::short_type_name;

/// What a layer call says about itself.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    /// Empty if the layer is named after its type.
    pub(crate) name: &'a str,
    pub(crate) origin: Origin,
}

/// The part of a [`Site`] that borrows nothing.
#[derive(Clone, Copy, Default)]
pub(crate) struct Origin {
    /// Empty if the layer's kind is its type or, failing that, its name.
    pub(crate) kind: &'static str,
    /// The type whose `forward*` method this is; empty for any other code.
    pub(crate) module: &'static str,
    /// The receiver's address, or 0. It is only compared, never dereferenced.
    pub(crate) address: usize,
    /// A wrapper's serial number, or 0. Unlike an address, it is never reused.
    pub(crate) serial: u32,
    /// A hash of the method's name, which tells the `forward*` methods of one type apart.
    pub(crate) method: u16,
    pub(crate) identity: Identity,
    /// Whether it is a `tracing` span, which is a layer only if it makes a tensor.
    pub(crate) is_span: bool,
}

impl Origin {
    /// `SelfAttention` for a method of `my::model::SelfAttention<T>`.
    pub(crate) fn type_name(&self) -> &'static str {
        short_type_name(self.module)
    }
}

/// What tells this layer from another of the same name in the same parent.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Identity {
    /// The address of the value that it runs on.
    Address,
    /// How many such calls came before it.
    #[default]
    Order,
    /// Only its parameters. The user chose the name, and could have chosen different ones.
    Name,
}

impl<'a> Site<'a> {
    /// A `forward*` method of `M`.
    #[inline]
    pub fn module<M: ?Sized>() -> Self {
        let origin = Origin {
            module: std::any::type_name::<M>(),
            ..Origin::default()
        };
        Self { name: "", origin }
    }

    /// Any other function or method.
    #[inline]
    pub fn function(name: &'static str) -> Self {
        let origin = Origin {
            kind: name,
            ..Origin::default()
        };
        Self { name, origin }
    }

    /// Adds the receiver.
    #[inline]
    pub fn instance<M: ?Sized>(mut self, receiver: &M) -> Self {
        self.origin.address = std::ptr::from_ref(receiver).addr();
        // Values of no size may all have one address.
        if size_of_val(receiver) > 0 {
            self.origin.identity = Identity::Address;
        }
        self
    }

    /// Adds a hash of the method's name.
    #[inline]
    pub fn method(mut self, hash: u16) -> Self {
        self.origin.method = hash;
        self
    }

    /// Adds the attribute's `name`.
    #[inline]
    pub fn name(self, name: &'a str) -> Self {
        Self { name, ..self }
    }

    /// Adds the attribute's `kind`.
    #[inline]
    pub fn kind(mut self, kind: &'static str) -> Self {
        self.origin.kind = kind;
        self
    }

    #[inline]
    pub(crate) fn expression(name: &'a str) -> Self {
        let origin = Origin {
            identity: Identity::Name,
            ..Origin::default()
        };
        Self { name, origin }
    }

    /// A span that the model stores is identified by its id, as a value is by its address.
    #[cfg(feature = "tracing")]
    pub(crate) fn span(name: &'static str, lasting_id: Option<u64>) -> Self {
        let mut site = Self::function(name);
        site.origin.is_span = true;
        if let Some(id) = lasting_id {
            (site.origin.address, site.origin.identity) = (id as usize, Identity::Address);
        }
        site
    }

    /// The site of the wrapped module itself, so that a module with its own attribute is still one
    /// row.
    pub(crate) fn wrapper<M>(name: &'a str, module: &M) -> Self {
        let mut site = Self::module::<M>().instance(module).name(name);
        // Even a module of no size has an address of its own, inside the wrapper.
        site.origin.identity = Identity::Address;
        site
    }

    pub(crate) fn serial(mut self, serial: u32) -> Self {
        self.origin.serial = serial;
        self
    }
}

/// Cuts a user's name to a length that bounds its cost.
#[inline]
pub(crate) fn truncate_name(name: &str) -> &str {
    const MAX_NAME_BYTES: usize = 200;
    &name[..name.floor_char_boundary(MAX_NAME_BYTES)]
}
