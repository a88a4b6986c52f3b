//! How a kernel says what it takes. The WGSL declarations are written from these.

use super::{Operand, TensorArgument};
use crate::gpu::shader::{self, Params, ParamsLayout, View};
use crate::spec::Stats;
use std::any::TypeId;
use std::sync::Arc;

/// `NONE` in `shaders/common/job.wgsl`.
const NONE: u32 = u32::MAX;

/// Declares what a kernel, or a common piece of WGSL, takes. The sections keep this order, and each
/// may be left out.
///
/// | section | a field `keys` is in WGSL | types |
/// | --- | --- | --- |
/// | `bindings` | `keys_bits`, `keys_write` and so on, with its view in `params.keys` | [`Binding`] |
/// | `params` | `params.keys`, which can change with no compiling | [`Param`] |
/// | `constants` | `KEYS`, which is part of the shader | [`Constant`] |
/// | `shared` | all that this other interface declares | [`Interface`] |
macro_rules! interface {
    (
        $(#[$doc:meta])*
        $visibility:vis struct $name:ident {
            $(bindings { $($(#[$binding_doc:meta])* $binding:ident: $binding_type:ty),* $(,)? })?
            $(params { $($(#[$param_doc:meta])* $param:ident: $param_type:ty),* $(,)? })?
            $(constants { $($(#[$constant_doc:meta])* $constant:ident: $constant_type:ty),* $(,)? })?
            $(shared { $($(#[$shared_doc:meta])* $shared:ident: $shared_type:ty),* $(,)? })?
        }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        $visibility struct $name {
            $($($(#[$binding_doc])* pub $binding: $binding_type,)*)?
            $($($(#[$param_doc])* pub $param: $param_type,)*)?
            $($($(#[$constant_doc])* pub $constant: $constant_type,)*)?
            $($($(#[$shared_doc])* pub $shared: $shared_type,)*)?
        }

        impl $crate::gpu::dispatch::Interface for $name {
            fn add_to(&self, arguments: &mut $crate::gpu::dispatch::Arguments) {
                use $crate::gpu::dispatch as traits;
                if !arguments.is_first::<Self>() {
                    return;
                }
                $($(traits::Binding::add_to(
                    &self.$binding,
                    [stringify!($binding), concat!("has_", stringify!($binding))],
                    arguments,
                );)*)?
                $($(traits::Param::add_to(&self.$param, stringify!($param), arguments);)*)?
                $($(arguments.constants.push(
                    (stringify!($constant), traits::Constant::value(&self.$constant)),
                );)*)?
                $($(traits::Interface::add_to(&self.$shared, arguments);)*)?
            }
        }
    };
}
pub(crate) use interface;

/// Declares an enum that is a [`Param`]. WGSL has `Mode::Final` as `MODE_FINAL`.
macro_rules! choices {
    ($(#[$doc:meta])* pub enum $name:ident { $($(#[$choice_doc:meta])* $choice:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum $name { $($(#[$choice_doc])* $choice,)* }

        impl $crate::gpu::dispatch::Param for $name {
            fn add_to(&self, name: &'static str, arguments: &mut $crate::gpu::dispatch::Arguments) {
                arguments.add_word(name, "u32", *self as u32);
                arguments.constants.extend([$((
                    concat!(stringify!($name), "_", stringify!($choice)),
                    $crate::gpu::shader::Constant::Count(Self::$choice as u32),
                )),*]);
            }
        }
    };
}
pub(crate) use choices;

/// What a kernel or a piece takes. [`interface!`] implements it.
pub trait Interface {
    fn add_to(&self, arguments: &mut Arguments);
}

impl<T: Interface> Interface for Option<T> {
    fn add_to(&self, arguments: &mut Arguments) {
        self.iter().for_each(|interface| interface.add_to(arguments));
    }
}

/// The values of some interfaces, gathered.
#[derive(Clone, Default)]
pub struct Arguments {
    pub tensors: Vec<TensorArgument>,
    pub layout: ParamsLayout,
    /// The tensors' views are filled in once it is known where their bindings start.
    pub params: Params,
    pub constants: Vec<(&'static str, shader::Constant)>,
    /// WGSL to add to the shader. Its text is part of the pipeline's key.
    pub generated: Vec<Arc<str>>,
    pub has_matrices: bool,
    added: Vec<TypeId>,
}

impl Arguments {
    pub fn add(&mut self, interfaces: &[&dyn Interface]) {
        interfaces.iter().for_each(|interface| interface.add_to(self));
    }

    /// Whether an interface is new here. Like a piece of WGSL, each counts once however many share it.
    pub fn is_first<T: 'static>(&mut self) -> bool {
        let is_first = !self.added.contains(&TypeId::of::<T>());
        self.added.extend(is_first.then(TypeId::of::<T>));
        is_first
    }

    pub fn add_word(&mut self, name: &'static str, wgsl_type: &'static str, bits: u32) {
        self.params.add_word(&mut self.layout, name, wgsl_type, bits);
    }

    pub(super) fn add_view(&mut self, name: &'static str, view: View) -> usize {
        self.params.add_view(&mut self.layout, name, view)
    }
}

/// An [`Input`](super::Input) or an [`Output`](super::Output). For an `Option` of one, WGSL also
/// has the constant `HAS_NAME`.
pub trait Binding {
    fn add_to(&self, names: [&'static str; 2], arguments: &mut Arguments);
}

impl<T: Binding> Binding for Option<T> {
    fn add_to(&self, names @ [name, flag]: [&'static str; 2], arguments: &mut Arguments) {
        arguments.constants.push((flag, shader::Constant::Flag(self.is_some())));
        match self {
            Some(tensor) => tensor.add_to(names, arguments),
            None => _ = arguments.add_view(name, View::default()),
        }
    }
}

/// A run-time value. A `usize`, a `bool` and the bits of `Stats` are `u32` in WGSL.
pub trait Param {
    fn add_to(&self, name: &'static str, arguments: &mut Arguments);
}

macro_rules! words {
    ($($type:ty => $wgsl:literal, $bits:expr;)*) => {$(
        impl Param for $type {
            fn add_to(&self, name: &'static str, arguments: &mut Arguments) {
                let bits: fn(Self) -> u32 = $bits;
                arguments.add_word(name, $wgsl, bits(*self));
            }
        }
    )*};
}

words! {
    usize => "u32", |count| count as u32;
    u32 => "u32", u32::from;
    bool => "u32", u32::from;
    i32 => "i32", i32::cast_unsigned;
    f32 => "f32", f32::to_bits;
    Stats => "u32", |stats| stats.bits();
    PackedList => "u32", |list| list.0.map_or(NONE, |list| (list.start / 4) as u32);
}

/// Where a list starts in the packed inputs, or `NONE`.
#[derive(Clone, Copy, Debug)]
pub struct PackedList(pub Option<Operand>);

/// A `View` of the packed inputs, whose offset is `NONE` if there is no such tensor.
#[derive(Clone, Copy, Debug)]
pub struct PackedView(pub Option<Operand>);

impl Param for PackedView {
    fn add_to(&self, name: &'static str, arguments: &mut Arguments) {
        let absent = View { offset: NONE, ..View::default() };
        arguments.add_view(name, self.0.map_or(absent, |tensor| tensor.view(0)));
    }
}

/// A function's table, which is dense in the packed inputs. So its `View` has the last index along
/// each axis in place of the strides.
#[derive(Clone, Copy, Debug)]
pub struct PackedTable(pub Operand);

impl Param for PackedTable {
    fn add_to(&self, name: &'static str, arguments: &mut Arguments) {
        let strides = self.0.shape.map(|len| len as u32 - 1);
        arguments.add_view(name, View { strides, ..self.0.view(0) });
    }
}

/// Those of some tensors.
pub type Names = &'static [&'static str];

/// A value that is part of the shader. `#each` goes through a `Stats` or [`Names`].
pub trait Constant {
    fn value(&self) -> shader::Constant;
}

macro_rules! constants {
    ($($type:ty => $value:expr;)*) => {$(
        impl Constant for $type {
            fn value(&self) -> shader::Constant {
                let value: fn(Self) -> shader::Constant = $value;
                value(*self)
            }
        }
    )*};
}

constants! {
    usize => |count| shader::Constant::Count(count as u32);
    u32 => shader::Constant::Count;
    bool => shader::Constant::Flag;
    f32 => |number| shader::Constant::Number(number.to_bits());
    Stats => shader::Constant::Statistics;
    Names => shader::Constant::Names;
}

#[test]
fn an_interface_that_two_others_share_is_added_once() {
    interface! {
        struct Inner {
            constants { size: usize }
        }
    }
    interface! {
        struct Outer {
            constants { flag: bool }
            shared { inner: Inner }
        }
    }
    let mut arguments = Arguments::default();
    arguments.add(&[&Inner { size: 3 }, &Outer { flag: true, inner: Inner { size: 3 } }]);
    let expected = [("size", shader::Constant::Count(3)), ("flag", shader::Constant::Flag(true))];
    assert_eq!(arguments.constants, expected);
}
