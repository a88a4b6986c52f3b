//! Allocates the tensors that a plan writes, and brings them to the host as an `Output`.

use crate::backend::Pending;
use crate::error::{Error, Result};
use crate::gpu::device::{Gpu, Job, Supply};
use crate::gpu::tensor::{NAMES, Outputs};
use crate::spec::{DType, Layout, Output, PassedOver, Stats, Tensor};
use ndarray::Axis;
use std::collections::HashMap;

impl Outputs<Tensor<'static>> {
    pub(crate) fn into_output(
        self,
        stats: Stats,
        kernel: String,
        passed_over: &[PassedOver],
    ) -> Result<Output> {
        let columns_of = |table: Option<Tensor<'static>>, stats: Stats| {
            let Some(table) = table else { return Ok(Vec::new()) };
            let table = table.as_array::<f32>()?;
            let columns = stats.named().zip(table.axis_iter(Axis(table.ndim() - 1)));
            let named = columns.map(|((stat, name), column)| match stat.dtype() {
                DType::I32 => (name, column.mapv(|word| word.to_bits() as i32).into()),
                _ => (name, column.as_standard_layout().into_owned().into()),
            });
            Ok::<_, Error>(named.collect())
        };
        let mut tensors = Vec::from_iter(self.out.map(|out| ("out", out)));
        tensors.extend(columns_of(self.stats, stats.per_row())?);
        tensors.extend(self.weights.map(|weights| ("weights", weights)));
        tensors.extend(columns_of(self.key_stats, stats.per_key())?);
        tensors.extend(self.key_tokens.map(|tokens| ("key_tokens", tokens)));
        tensors.extend(self.head_summary.map(|table| ("head_summary", table)));
        tensors.extend(self.width_by_position.map(|table| ("width_by_position", table)));
        let the_rest = [
            ("top_keys", self.top_keys),
            ("top_weights", self.top_weights),
            ("d_q", self.d_q),
            ("d_k", self.d_k),
            ("d_v", self.d_v),
            ("d_scores", self.d_scores),
            ("d_sink", self.d_sink),
            ("d_temperature", self.d_temperature),
            ("d_bias", self.d_bias),
            ("d_alibi", self.d_alibi),
            ("d_table_0", self.d_table_0),
            ("d_table_1", self.d_table_1),
            ("d_table_2", self.d_table_2),
            ("d_table_3", self.d_table_3),
        ];
        tensors.extend(the_rest.into_iter().filter_map(|(name, tensor)| Some((name, tensor?))));
        Ok(Output {
            tensors,
            backend: "gpu",
            kernel,
            passed_over: passed_over.into(),
            left_padding: None,
        })
    }
}

impl Outputs {
    /// Without `out`, `weights` and the gradients, which are far larger.
    pub(crate) fn statistics(&self) -> Self {
        Self {
            stats: self.stats.clone(),
            key_stats: self.key_stats.clone(),
            key_tokens: self.key_tokens.clone(),
            head_summary: self.head_summary.clone(),
            width_by_position: self.width_by_position.clone(),
            top_keys: self.top_keys.clone(),
            top_weights: self.top_weights.clone(),
            ..Self::default()
        }
    }
}

impl Gpu {
    /// Submits the copies at once.
    pub(crate) fn start_reading_output(
        &self,
        outputs: Outputs,
        stats: Stats,
        kernel: String,
        passed_over: &[PassedOver],
    ) -> Result<Pending<Output>> {
        let pending = self.submit_and_read_outputs(|_| Ok(()), &[outputs])?;
        let passed_over = passed_over.to_vec();
        Ok(Box::pin(
            async move { pending.await?.remove(0).into_output(stats, kernel, &passed_over) },
        ))
    }

    pub(crate) fn allocate_outputs(&self, batch: &[Outputs<Layout>]) -> Result<Vec<Outputs>> {
        self.outputs_from(Supply::New, batch)
    }

    /// Tensors of one name lie together, so that one binding reaches those of many requests.
    pub(crate) fn outputs_from(
        &self,
        supply: Supply<'_>,
        batch: &[Outputs<Layout>],
    ) -> Result<Vec<Outputs>> {
        let mut of_each_name = HashMap::new();
        for name in NAMES {
            let all = batch.iter().flat_map(Outputs::iter).filter(|(known, _)| *known == name);
            let layouts: Vec<_> = all.map(|(name, layout)| (name, layout.clone())).collect();
            of_each_name.insert(name, self.allocate_from(supply, &layouts)?.into_iter());
        }
        let mut next = |name| {
            of_each_name.get_mut(name).and_then(Iterator::next).expect("one for each layout")
        };
        Ok(batch.iter().map(|layouts| layouts.map(|name, _| next(name))).collect())
    }

    pub(crate) fn submit_and_read_outputs(
        &self,
        record: impl FnOnce(&mut Job<'_>) -> Result<()>,
        batch: &[Outputs],
    ) -> Result<Pending<Vec<Outputs<Tensor<'static>>>>> {
        let tensors: Vec<_> =
            batch.iter().flat_map(Outputs::iter).map(|(_, tensor)| tensor.clone()).collect();
        let pending = self.submit_and_read(record, &tensors)?;
        let present: Vec<_> = batch.iter().map(|outputs| outputs.map(|_, _| ())).collect();
        Ok(Box::pin(async move {
            let mut tensors = pending.await?.into_iter();
            Ok(present
                .iter()
                .map(|outputs| outputs.map(|_, ()| tensors.next().expect("one for each")))
                .collect())
        }))
    }
}
