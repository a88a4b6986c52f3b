//! Keeps recent plans, since a plan owns its scratch memory.

use attnscope::{Attention, Gpu, Inputs, Layout, Plan, Result};
use std::sync::{Arc, Mutex, PoisonError};

/// Layers of one shape and options share two plans, so this is room for 16 kinds of layer.
const MOST_PLANS: usize = 32;

/// The most recently used plan is last.
#[derive(Debug, Default)]
pub struct Plans(Mutex<Vec<Entry>>);

#[derive(Debug)]
struct Entry {
    options: Attention,
    inputs: Inputs<Layout>,
    plan: Arc<Plan>,
}

impl Plans {
    pub fn get(&self, gpu: &Gpu, options: &Attention, inputs: Inputs<Layout>) -> Result<Arc<Plan>> {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let matches = |entry: &Entry| entry.options == *options && entry.inputs == inputs;
        let entry = match entries.iter().rposition(matches) {
            Some(index) => entries.remove(index),
            None => {
                let plan = Arc::new(gpu.plan(options, &inputs)?);
                Entry { options: options.clone(), inputs, plan }
            }
        };
        if entries.len() == MOST_PLANS {
            entries.remove(0);
        }
        let plan = entry.plan.clone();
        entries.push(entry);
        Ok(plan)
    }
}
