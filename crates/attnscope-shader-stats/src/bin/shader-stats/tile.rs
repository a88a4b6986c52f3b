//! What one tile costs each kernel, and the most that it may.

use crate::assembly::Body;
use crate::shader::Shader;
use anyhow::{Context, Result, bail, ensure};

const MOST_FULL_WAITS: u32 = 6;

pub struct Cost {
    pub full_waits: u32,
    /// Of a kernel on cooperative matrices.
    pub per_product: Option<PerProduct>,
}

/// Instructions for each matrix product.
pub struct PerProduct {
    pub vector: f64,
    pub workgroup_memory: f64,
}

impl Cost {
    /// None for the small kernels that only prepare or finish another's work.
    pub fn of(shader: &Shader, code: &Body) -> Result<Option<Self>> {
        let full_waits = match shader.kernel.as_str() {
            "matrix" | "matrix_backward" | "matrix_key_stats" => {
                return Self::of_interior_tile(code).map(Some);
            }
            "prefill" | "decode" | "backward_tiles" | "key_stats" => {
                let tile = code.loops.iter().max_by_key(|body| body.total(|counts| counts.vector));
                full_waits(tile.context("it has no loop over tiles")?, most_trips(shader)?)?
            }
            // A thread takes one share of one row, so the whole shader counts.
            "softmax" => full_waits(code, None)?,
            _ => return Ok(None),
        };
        Ok(Some(Self { full_waits, per_product: None }))
    }

    /// The loops inside that over tiles run only on an edge, or to rescale.
    fn of_interior_tile(code: &Body) -> Result<Self> {
        let products = |body: &Body| body.total(|counts| counts.matrix_products);
        let tile = match code.loops.iter().filter(|body| products(body) > 0).collect::<Vec<_>>()[..]
        {
            [tile] if tile.own.matrix_products == products(tile) => tile.own,
            _ => bail!("its matrix products are not all in the body of one loop"),
        };
        let share = |count| f64::from(count) / f64::from(tile.matrix_products);
        let per_product = PerProduct {
            vector: share(tile.vector),
            workgroup_memory: share(tile.workgroup_memory),
        };
        Ok(Self { full_waits: tile.full_waits, per_product: Some(per_product) })
    }

    /// A phrase for each target that it misses. Heads of over 128 features have none.
    pub fn misses(&self, shader: &Shader) -> Vec<String> {
        let mut misses = Vec::new();
        if self.full_waits > MOST_FULL_WAITS && shader.head_dim().is_none_or(|dim| dim <= 128) {
            misses.push(format!("{} full waits a tile, over {MOST_FULL_WAITS}", self.full_waits));
        }
        let Some(found) = &self.per_product else { return misses };
        // The lowest tile is for decoding, where reading K and V is the whole cost.
        let is_tall = shader.constant("TILE_ROWS").is_ok_and(|rows| rows > 16);
        let (most_vector, most_memory) = match (shader.kernel.as_str(), shader.head_dim()) {
            ("matrix", Some(64)) if is_tall => (16.0, f64::INFINITY),
            ("matrix", Some(128)) if is_tall => (9.0, 4.5),
            ("matrix_backward", Some(128)) => (14.0, 6.0),
            _ => return misses,
        };
        for (kind, count, most) in [
            ("vector", found.vector, most_vector),
            ("workgroup-memory", found.workgroup_memory, most_memory),
        ] {
            if count > most {
                misses.push(format!("{count:.2} {kind} instructions a product, over {most}"));
            }
        }
        misses
    }
}

/// Of `body`, where each loop directly inside that waits makes `trips`.
fn full_waits(body: &Body, trips: Option<u32>) -> Result<u32> {
    let mut waits = body.own.full_waits;
    for inner in &body.loops {
        let inside = inner.total(|counts| counts.full_waits);
        ensure!(inside == inner.own.full_waits, "it waits in a nested loop of unknown length");
        if inside > 0 {
            waits += inside * trips.context("it waits in a loop of unknown length")?;
        }
    }
    Ok(waits)
}

/// The trips of the longest loop that loads within a tile. The compiler unrolls some loops, and the
/// assembly does not say which are left, so this errs on the high side.
fn most_trips(shader: &Shader) -> Result<Option<u32>> {
    let get = |name| shader.constant(name);
    let key_quads = get("KEY_QUADS")?;
    Ok(match shader.kernel.as_str() {
        "decode" => {
            let of_keys = key_quads.div_ceil(get("KEY_PASSES")? * get("KEY_LANES")?);
            let pass_quads = get("THREADS")? / get("VALUE_LANES")?;
            Some(of_keys.max(get("TILE_QUADS")? / (get("VALUE_PASSES")? * pass_quads)))
        }
        "backward_tiles" => {
            let of_products = key_quads.max(get("VALUE_QUADS")?).div_ceil(get("CHUNK_QUADS")?);
            Some(of_products.max(get("CHUNK_STEPS")?))
        }
        _ if key_quads > 0 => Some(key_quads.div_ceil(get("CHUNK_QUADS")?)),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::Cost;
    use crate::{assembly::Body, shader::Shader};

    fn cost(kernel: &str, head_dim: u32, assembly: &str) -> anyhow::Result<(Cost, Vec<String>)> {
        let wgsl = format!(
            "const k_FEATURES = {head_dim}u; const KEY_QUADS = k_FEATURES / 4u;
             const CHUNK_QUADS = 8u; const TILE_ROWS = 64u;"
        );
        let shader = Shader::parse(&format!("prefill-4k-f16-0-{kernel}"), &wgsl)?;
        let cost = Cost::of(&shader, &Body::parse(assembly))?.expect("a kernel with tiles");
        let misses = cost.misses(&shader);
        Ok((cost, misses))
    }

    fn in_loop(label: &str, body: &str) -> String {
        format!("{label}:\n{body}s_branch {label}\n")
    }

    const WAIT: &str = "s_waitcnt vmcnt(0)\n";

    #[test]
    fn an_inner_loops_waits_count_once_for_each_chunk_of_features() {
        let chunks = in_loop("BB2", &WAIT.repeat(2));
        let code = in_loop("BB1", &format!("v_fma_f32\n{WAIT}{chunks}")) + &in_loop("BB3", WAIT);
        let (narrow, misses) = cost("prefill", 64, &code).unwrap();
        assert_eq!((narrow.full_waits, misses.len()), (5, 0));
        assert_eq!(cost("prefill", 128, &code).unwrap().1, ["9 full waits a tile, over 6"]);
        assert!(cost("softmax", 0, &code).is_err());
    }

    #[test]
    fn a_matrix_kernel_is_judged_by_its_tile_loop_without_the_loops_inside() {
        let rescale = in_loop("BB2", &format!("ds_load\nv_mul\n{WAIT}").repeat(50));
        let tile = "v_wmma\n".repeat(2) + &"v_mul\n".repeat(20) + &"ds_load\n".repeat(9);
        let code = in_loop("BB1", &(tile + &rescale));
        let (_, misses) = cost("matrix", 128, &code).unwrap();
        assert_eq!(misses, ["10.00 vector instructions a product, over 9"]);
        assert!(cost("matrix", 64, &code).unwrap().1.is_empty());
        assert!(cost("matrix", 128, &in_loop("BB1", &in_loop("BB2", "v_wmma\n"))).is_err());
    }
}
