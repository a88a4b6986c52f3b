// The statistics that sum, over a row's keys, each weight times a term. For each one that
// `src/spec/stats.rs` declares, `NAME_terms` gives the terms of four keys. They must be finite.

#use logits

// Where the prefix ends: among the segment's keys, or among a cache's tokens.
var<private> prefix_end: u32;

fn open_weighted_sums(batch: u32) {
    let end = end_of_first(params, batch, params.prefix);
    prefix_end = end - select(min(end, params.first_key), 0u, IS_CACHE);
}

fn prefix_mass_terms(row: Row, keys: vec4u) -> vec4f {
    return vec4f(select(keys, tokens_of(keys), IS_CACHE) < vec4u(prefix_end));
}

fn mean_distance_terms(row: Row, keys: vec4u) -> vec4f {
    return token_distances(row.position, keys);
}
