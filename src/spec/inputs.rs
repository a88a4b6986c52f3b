//! The tensors of a call.

use crate::error::Result;

macro_rules! inputs {
    (
        main: $($(#[$main_doc:meta])* $main:ident),*;
        extra: $($(#[$extra_doc:meta])* $extra:ident),*;
    ) => {
        /// The tensors of one call. `T` is [`Tensor`](crate::Tensor) on the host,
        /// [`DeviceTensor`](crate::DeviceTensor) on a GPU, or [`Layout`](crate::Layout) for planning.
        ///
        /// The main tensors choose the operation: attention from `q`, `k` and `v`, its statistics
        /// alone from `q` and `k`, a softmax from `scores`, or row entropy from `weights`. `q`, `k`
        /// and `v` may leave out `B`, or `B` and `H`; results then do too.
        ///
        /// With `d_out`, `d_weights`, `d_entropy` or `d_lse`, the call also gives the gradients of
        /// its main tensors, `sink` and `temperature`: see [`Output::d_q`](crate::Output::d_q).
        /// [`Attention::gradients`](crate::Attention::gradients) asks for more.
        ///
        /// ```
        /// use attnscope::{Inputs, Tensor, ndarray::Array4};
        ///
        /// let x = Array4::<f32>::zeros((2, 4, 16, 8));
        /// let inputs: Inputs<Tensor> = Inputs::new(&x, &x, &x).key_lengths(vec![16, 9]);
        /// assert_eq!(inputs.iter().count(), 4);
        /// ```
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub struct Inputs<T> {
            $($(#[$main_doc])* pub $main: Option<T>,)*
            $($(#[$extra_doc])* pub $extra: Option<T>,)*
        }

        impl<T> Default for Inputs<T> {
            fn default() -> Self {
                Self { $($main: None,)* $($extra: None,)* }
            }
        }

        impl<T> Inputs<T> {
            /// The name of every field.
            pub const NAMES: &[&str] = &[$(stringify!($main),)* $(stringify!($extra),)*];

            $(
                $(#[$extra_doc])*
                #[must_use]
                pub fn $extra(self, tensor: impl Into<T>) -> Self {
                    Self { $extra: Some(tensor.into()), ..self }
                }
            )*

            /// The field with this name, if there is one.
            pub fn field_mut(&mut self, name: &str) -> Option<&mut Option<T>> {
                match name {
                    $(stringify!($main) => Some(&mut self.$main),)*
                    $(stringify!($extra) => Some(&mut self.$extra),)*
                    _ => None,
                }
            }

            /// The tensors that are present, with their names.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, &T)> {
                let all = [$((stringify!($main), &self.$main),)* $((stringify!($extra), &self.$extra),)*];
                all.into_iter().filter_map(|(name, tensor)| Some((name, tensor.as_ref()?)))
            }

            /// Converts each tensor that is present, stopping at the first error.
            pub fn try_map<'s, U, E>(
                &'s self,
                mut convert: impl FnMut(&'static str, &'s T) -> Result<U, E>,
            ) -> Result<Inputs<U>, E> {
                let mut apply = |name, tensor: &'s Option<T>| {
                    tensor.as_ref().map(|tensor| convert(name, tensor)).transpose()
                };
                Ok(Inputs {
                    $($main: apply(stringify!($main), &self.$main)?,)*
                    $($extra: apply(stringify!($extra), &self.$extra)?,)*
                })
            }
        }
    };
}

inputs! {
    main:
    /// Queries, `[B, H, Nq, D]`, in f32, f16 or bf16.
    q,
    /// Keys, `[B, Hkv, Nk, D]`, in any float type, or in i8 or fp8 with `k_scale`. `Hkv` divides `H`.
    k,
    /// Values, `[B, Hkv, Nk, Dv]`, in any of the types of `k`. They may be a view of it.
    v,
    /// Scores for a standalone softmax: `[..., Nq, Nk]`, or one row.
    scores,
    /// Weights whose row entropy is wanted: `[..., Nk]`.
    weights;

    extra:
    /// Which keys each query may see; **true is visible**. It broadcasts to `[B, H, Nq, Nk]`, and
    /// is bool, or i32 with 0 for hidden.
    mask,
    /// Added to the scores. It broadcasts to `[B, H, Nq, Nk]`. It hides a key if it is -1e8 or
    /// less, the lowest number of its type, or 9,000 below the largest that the query otherwise sees.
    bias,
    /// Temperatures above 0 that broadcast to `[B, H, Nq]`: one per head is `[H, 1]`.
    temperature,
    /// One extra logit per head, `[H]`, which takes weight and has no value.
    sink,
    /// One ALiBi slope per head, `[H]`.
    alibi,
    /// How many keys of each sequence are real, `[B]`, in i32. The rest are never read.
    key_lengths,
    /// How many queries of each sequence are real, `[B]`, in i32. The rest see no key.
    query_lengths,
    /// Packs sequences along the token axis of a `q` of rank 3: sequence `b` has the queries from
    /// `query_starts[b]` up to `query_starts[b + 1]`. It is `[B + 1]`, in i32, and begins at 0.
    query_starts,
    /// The same for `k` and `v`. Without it and without pages, `query_starts` serves for both.
    key_starts,
    /// Makes `k` and `v` pools of pages, `[pages, Hkv, S, D]`: key `j` of sequence `b` is slot
    /// `j % S` of page `page_table[b, j / S]`. It is `[B, P]`, in i32, and needs `key_lengths`.
    page_table,
    /// What multiplies a `k` in i8 or fp8. It broadcasts to the shape of `k` with a last axis of 1,
    /// or of `D / 32` for a scale per 32 features.
    k_scale,
    /// The same for `v`.
    v_scale,
    /// For a tree of tokens that a cache does not append: how far past the cache's last token each
    /// stands, from 0, for rotary embedding. It is i32, and broadcasts to `[B, Nq]`.
    positions,
    /// A table that a [score or mask function](crate::functions::Table) reads, of rank 1 to 4.
    table_0,
    /// Another such table.
    table_1,
    /// Another such table.
    table_2,
    /// Another such table.
    table_3,
    /// Takes the place of [dropout's](crate::Attention::dropout) seed: i32 `[2]`, its low word and
    /// then its high word.
    seed,
    /// The gradient of `out`, in its shape and any float type.
    d_out,
    /// The gradient of a standalone softmax's weights, in their shape and any float type.
    d_weights,
    /// The gradient of the entropy. It broadcasts to `[B, H, Nq]`.
    d_entropy,
    /// The gradient of `lse`. It broadcasts to `[B, H, Nq]`.
    d_lse,
    /// [`Outputs::saved`](crate::Outputs::saved) from a forward pass with the same options and
    /// tensors, on the same device. A [`Plan`](crate::Plan) that has it writes only the gradients.
    saved;
}

impl<T> Inputs<T> {
    /// Attention.
    pub fn new(q: impl Into<T>, k: impl Into<T>, v: impl Into<T>) -> Self {
        Self { v: Some(v.into()), ..Self::from_qk(q, k) }
    }

    /// Attention's statistics, with no `out`.
    pub fn from_qk(q: impl Into<T>, k: impl Into<T>) -> Self {
        Self { q: Some(q.into()), k: Some(k.into()), ..Self::default() }
    }

    /// Queries alone, which attend to what a cache holds.
    pub fn from_q(q: impl Into<T>) -> Self {
        Self { q: Some(q.into()), ..Self::default() }
    }

    /// A masked softmax of given scores. Its result is `weights`.
    pub fn from_scores(scores: impl Into<T>) -> Self {
        Self { scores: Some(scores.into()), ..Self::default() }
    }

    /// The entropy of each row of given weights. It takes no other tensor and no option.
    pub fn from_weights(weights: impl Into<T>) -> Self {
        Self { weights: Some(weights.into()), ..Self::default() }
    }

    /// Converts each tensor that is present.
    pub fn map<'s, U>(&'s self, mut convert: impl FnMut(&'s T) -> U) -> Inputs<U> {
        let Ok(inputs) =
            self.try_map(|_, tensor| Ok::<_, std::convert::Infallible>(convert(tensor)));
        inputs
    }

    /// The tensor with this name, if it is present.
    pub fn get(&self, name: &str) -> Option<&T> {
        self.iter().find_map(|(known, tensor)| (known == name).then_some(tensor))
    }

    /// Whichever of `q`, `scores` and `weights` is present.
    pub(crate) fn first(&self) -> Option<(&'static str, &T)> {
        self.iter().find(|(name, _)| matches!(*name, "q" | "scores" | "weights"))
    }
}
