//! A cache's buffers, and its move to larger ones.

use super::fate::Fate;
use crate::error::{Error, Result};
use crate::gpu::device::{Gpu, Workspace};
use crate::gpu::kernels::common::{CacheMemory, StateLayout};
use crate::gpu::plan::{Bound, Buffers};
use crate::gpu::schedule;
use crate::gpu::tensor::DeviceTensor;
use crate::paging::RowFormat;
use crate::spec::{CacheConfig, DType, Layout, MAX_POSITION};

/// A growing cache starts with room for this many tokens, and a page for each sequence.
const FEWEST_TOKENS: usize = 64;

#[derive(Clone, Debug)]
pub struct Memory {
    pub layout: StateLayout,
    pub state: DeviceTensor,
    /// The rows of keys and of values, `[kv_heads, slots, words]`. Heads come first, so that a pool
    /// too large for one binding can be bound some heads at a time.
    pools: [DeviceTensor; 2],
}

/// A cache on its way to larger memory, in encoders that may yet be dropped. So every encoder repeats
/// the move until one has run, and only the first to run copies anything.
#[derive(Debug)]
pub struct Move {
    pub to: Memory,
    pub bound: Bound,
    pub carriers: Vec<Fate>,
}

impl Memory {
    pub fn new(gpu: &Gpu, config: &CacheConfig) -> Result<Self> {
        let fewest = FEWEST_TOKENS.div_ceil(config.page_size);
        let (pool_pages, table_width) = match (config.capacity_pages(), config.most_pages()) {
            (Some(pages), most) => (pages, most.unwrap_or(pages).min(config.fixed_pages() + pages)),
            // Sequences that all copy one shared page hold it until they have done so.
            (None, Some(most)) => (config.batch.saturating_mul(most) + config.batch / 2, most),
            (None, None) => (fewest.max(config.batch), fewest),
        };
        let turns = config.turns()?;
        let layout =
            StateLayout { pairs: turns.len(), batch: config.batch, pool_pages, table_width };
        let memory =
            Self { layout, pools: pools(gpu, config, pool_pages)?, state: state(gpu, layout)? };

        // wgpu would zero the counts where no signature can show that it did.
        let mut words = vec![0; layout.owners_at()];
        let halves = turns.iter().flat_map(|turn| [*turn as u32, (turn >> 32) as u32]);
        words[StateLayout::FREQUENCIES_AT..]
            .iter_mut()
            .zip(halves)
            .for_each(|(to, half)| *to = half);
        gpu.write_signed("a cache's state", || {
            gpu.queue().write_buffer(memory.state.buffer(), 0, bytemuck::cast_slice(&words));
        })?;
        Ok(memory)
    }

    pub fn bytes(&self) -> u64 {
        self.pools.iter().map(|pool| pool.layout().bytes()).sum()
    }

    pub fn place<'a>(&self, config: &'a CacheConfig, buffers: &mut Buffers) -> CacheMemory<'a> {
        let [keys, values] = self.pools.each_ref().map(|pool| buffers.place(pool));
        CacheMemory::new(config, self.layout, &buffers.place(&self.state), [&keys, &values])
    }

    /// To a pool and tables of at least these sizes. One that must grow doubles, if there is room.
    pub fn plan_move(
        &self,
        gpu: &Gpu,
        config: &CacheConfig,
        [pool_pages, table_width]: [usize; 2],
    ) -> Result<Move> {
        let mut layout = self.layout;
        let pools = match pool_pages > layout.pool_pages {
            true => {
                doubling(&mut layout.pool_pages, pool_pages, |pages| pools(gpu, config, pages))?
            }
            false => self.pools.clone(),
        };
        if table_width > layout.table_width {
            layout.table_width = table_width.max(2 * layout.table_width);
        }
        let to = Self { layout, pools, state: state(gpu, layout)? };

        let mut buffers = Buffers::default();
        let [from_memory, to_memory] = [self, &to].map(|memory| memory.place(config, &mut buffers));
        let [is_due, one_and_zero] = [gpu.upload(vec![1])?, gpu.upload(vec![1, 0])?];
        let schedule = schedule::cache::relocate(
            &gpu.shared.hardware,
            [&from_memory, &to_memory],
            &buffers.place(&is_due),
            &buffers.place(&one_and_zero),
        )?;
        let bound = gpu.bind(&schedule, &buffers, &Workspace::default())?;
        Ok(Move { to, bound, carriers: Vec::new() })
    }
}

/// Makes something of twice the size, or as near to that as there is room for, but at least `needed`.
fn doubling<T>(size: &mut usize, needed: usize, make: impl Fn(usize) -> Result<T>) -> Result<T> {
    let mut spare = (2 * *size).saturating_sub(needed);
    loop {
        match make(needed + spare) {
            Err(_) if spare > 0 => spare /= 2,
            result => return result.inspect(|_| *size = needed + spare),
        }
    }
}

fn pools(gpu: &Gpu, config: &CacheConfig, pages: usize) -> Result<[DeviceTensor; 2]> {
    let slots = pages.saturating_mul(config.page_size);
    Error::check_limit("a cache's pool, in tokens,", slots as u64, "max_position", MAX_POSITION)?;
    let [key_words, value_words] = RowFormat::new(config).words;
    let pool = |name, words| {
        let head = Layout::new(DType::I32, &[slots, words]);
        gpu.shared.hardware.check_binding("one head of the cache's pool", head.bytes())?;
        let layout = Layout::new(DType::I32, &[config.kv_heads, slots, words]);
        Ok::<_, Error>(gpu.allocate(&[(name, layout)])?.remove(0))
    };
    Ok([pool("cached keys", key_words)?, pool("cached values", value_words)?])
}

fn state(gpu: &Gpu, layout: StateLayout) -> Result<DeviceTensor> {
    let words = Layout::new(DType::I32, &[layout.words()]);
    gpu.shared.hardware.check_binding("a cache's page tables", words.bytes())?;
    gpu.zeros(words)
}
