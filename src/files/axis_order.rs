//! The order of a file's axes.

use crate::front_end::Result;
use crate::front_end::text::count;
use crate::ndarray::Axis;
use crate::spec::each_array;
use crate::{Inputs, Tensor};

/// The inputs and results that have an axis for heads and one for tokens, in either order.
const ORDERED: [&str; 8] = ["q", "k", "v", "out", "d_q", "d_k", "d_v", "d_out"];

/// The order of the axes of `q`, `k`, `v`, `out`, and their gradients and scales, in a file. In a
/// pool, the pages take the place of the batch, and a page's slots that of the tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AxisOrder {
    /// Batch, heads, tokens, features: the library's own order.
    #[default]
    Bhnd,
    /// Batch, tokens, heads, features.
    Bnhd,
}

impl AxisOrder {
    /// Results as a file in this order holds them. Statistics keep their heads first.
    pub fn as_saved<'a>(
        self,
        results: &'a [(&'a str, Tensor<'_>)],
    ) -> Result<Vec<(&'a str, Tensor<'a>)>> {
        results.iter().map(|(name, tensor)| Ok((*name, self.swap(name, tensor.view())?))).collect()
    }

    /// Goes from this order to the library's, or back: the swap is its own inverse.
    pub(super) fn swap<'a>(self, name: &str, tensor: Tensor<'a>) -> Result<Tensor<'a>> {
        Ok(match (self, tensor.shape().len()) {
            _ if !ORDERED.contains(&name) => tensor,
            (Self::Bnhd, 3) => tensor.permute(&[1, 0, 2])?,
            (Self::Bnhd, 4) => tensor.permute(&[0, 2, 1, 3])?,
            _ => tensor,
        })
    }

    /// Puts a scale in the library's order. It broadcasts to its tensor as the file holds that.
    pub(super) fn swap_scale(
        self,
        mut scale: Tensor<'static>,
        of: Option<&Tensor<'_>>,
    ) -> Result<Tensor<'static>> {
        let rank = of.map_or(0, |tensor| tensor.shape().len());
        if self == Self::Bhnd || !(2..=rank).contains(&scale.shape().len()) {
            return Ok(scale);
        }
        while scale.shape().len() < rank {
            each_array!(&mut scale.0, array => array.insert_axis_inplace(Axis(0)));
        }
        self.swap("k", scale)
    }

    /// A note if, read in this order, the keys have more heads than tokens.
    pub(super) fn note_if_unlikely(self, inputs: &Inputs<Tensor<'_>>) -> Option<String> {
        // A page may well have fewer slots than heads.
        let k = inputs.k.as_ref().filter(|_| inputs.page_table.is_none())?;
        let &[.., heads, tokens, _] = k.shape() else { return None };
        let (other, flag) = match self {
            Self::Bhnd => ("[B, N, H, D]", "bnhd"),
            Self::Bnhd => ("[B, H, N, D]", "bhnd"),
        };
        let tokens_read = count(tokens, "token", "tokens");
        (heads > tokens.max(1)).then(|| {
            format!("`k` is read as {heads} heads of {tokens_read}. If it is {other}, use --layout {flag}")
        })
    }
}
