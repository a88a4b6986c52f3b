// One step of the search for each row's temperature. A thread per row.
//
// It runs on either side of a forward pass. Before, it gives each row the temperature to try. After,
// it reads the row's record, and either chooses the next or writes the row's results. `progress` and
// `results` start as zeros.
//
// `src/cpu/measures/search.rs` takes the same steps, and `docs/algorithms.md` explains them.

#use block
#use floats

const COLDEST = 1.0 / HOTTEST;
// The longest step that no model vouches for. Steps are in the log of the temperature.
const STRIDE = 3.0;
// Rounding swamps the difference in slope of two trials that are closer than this.
const NEARBY = 0.02;
const BISECTIONS = 20u;

// Words of a row's progress: the passes so far, the next temperature, and the nearest trial on
// either side of the target.
const PASSES = 0u;
const NEXT = 1u;
const COLD = 2u;
const HOT = 5u;

// What a pass found. A key's depth is how far its logit lies under the largest, and it weighs
// exp(-depth). A temperature of 0 stands for no trial.
struct Trial {
    temperature: f32,
    weights: f32,
    weighted_depths: f32,
}

fn trial_at(at: u32) -> Trial {
    let words = bitcast<vec4f>(progress_gather(at + vec4u(0u, 1u, 2u, 2u)));
    return Trial(words.x, words.y, words.z);
}

fn entropy_of(trial: Trial) -> f32 {
    return max(log(trial.weights) + trial.weighted_depths / trial.weights, 0.0);
}

// Whether any key below the largest has weight.
fn has_depth(trial: Trial) -> bool {
    return trial.weighted_depths > 1e-30;
}

// Keys of one depth.
struct Level {
    weight: f32,
    depth: f32,
}

// All keys but the first, as one level whose depth is that at `temperature`.
fn rest_of(trial: Trial, temperature: f32) -> Level {
    var weight = trial.weights - 1.0;
    if weight < 1e-4 {
        // Adding 1 rounded it away, so take it for one key: depth * exp(-depth) is known.
        let x = -log(min(trial.weighted_depths, 0.01));
        weight = trial.weighted_depths / (x + log(x + log(x)));
    }
    return Level(weight, trial.weighted_depths / weight * (trial.temperature / temperature));
}

// A stand-in for a row's keys, which agrees with the trials that it was fitted to.
struct Model {
    // Unless this is 0, the log of the rest's weight falls from that of their count as a power of
    // the sharpness.
    count: f32,
    fall: f32,
    power: f32,
    // Otherwise they lie on two levels, which have these weights at a sharpness of `base`.
    weights: vec2f,
    depths: vec2f,
    base: f32,
}

fn spread(rest: Level, keys: f32) -> Model {
    let fall = max(log(keys - 1.0) - log(rest.weight), rest.depth);
    return Model(keys - 1.0, fall, rest.depth / fall, vec2f(0.0), vec2f(0.0), 0.0);
}

// The two levels that have both trials' weights and mean depths: Prony's method.
fn levels(latest: Trial, other: Trial) -> Model {
    let own = rest_of(latest, latest.temperature);
    let sharpness = latest.temperature / other.temperature;
    var cold = own;
    var hot = own;
    if sharpness > 1.0 { cold = rest_of(other, latest.temperature); } else { hot = rest_of(other, latest.temperature); }
    let apart = abs(sharpness - 1.0);
    let fall = log(hot.weight / cold.weight);
    if !(cold.depth * apart < fall && fall < hot.depth * apart) {
        return Model(0.0, 0.0, 0.0, vec2f(own.weight, 0.0), vec2f(own.depth), 1.0);
    }

    var range = vec2f(0.0, cold.depth);
    var depths = vec2f(0.0);
    for (var turn = 0u; turn <= BISECTIONS; turn++) {
        let shallow = (range.x + range.y) / 2.0;
        let deep = (fall + log((hot.depth - shallow) / (cold.depth - shallow))) / apart;
        let is_past = deep > hot.depth && log((deep - cold.depth) / (deep - hot.depth)) <= fall - apart * shallow;
        range = select(vec2f(shallow, range.y), vec2f(range.x, shallow), is_past);
        depths = vec2f(shallow, max(deep, hot.depth));
    }
    let share = (hot.depth - depths.x) / (depths.y - depths.x);
    return Model(0.0, 0.0, 0.0, vec2f(1.0 - share, share) * hot.weight, depths, min(sharpness, 1.0));
}

// At this step from the latest trial.
fn modelled_entropy(model: Model, step: f32) -> f32 {
    let sharpness = exp(-step);
    var weights = model.weights * exp(clamp((model.base - sharpness) * model.depths, vec2f(-80.0), vec2f(30.0)));
    var depths = model.depths * sharpness;
    if model.count > 0.0 {
        let fall = model.fall * exp(-model.power * step);
        weights.x = model.count * exp(-min(fall, 80.0));
        depths.x = model.power * fall;
    }
    return entropy_of(Trial(0.0, 1.0 + weights.x + weights.y, dot(weights, depths)));
}

// The step, of at most `room`, that takes `excess` off the model's entropy.
fn step_by_model(model: Model, excess: f32, room: f32) -> f32 {
    let wanted = modelled_entropy(model, 0.0) - excess;
    var range = vec2f(min(room, 0.0), max(room, 0.0));
    for (var turn = 0u; turn < BISECTIONS; turn++) {
        let middle = (range.x + range.y) / 2.0;
        range = select(vec2f(middle, range.y), vec2f(range.x, middle), modelled_entropy(model, middle) > wanted);
    }
    return (range.x + range.y) / 2.0;
}

fn distance_between(latest: Trial, other: Trial) -> f32 {
    if other.temperature == 0.0 { return POISONED; }
    return abs(log(other.temperature / latest.temperature));
}

// `near` was the bracket's end on the latest trial's side of the target, and `far` is the other.
fn next_temperature(latest: Trial, near: Trial, far: Trial, excess: f32, keys: f32, passes: u32) -> f32 {
    var nearest = near;
    if distance_between(latest, far) < distance_between(latest, near) { nearest = far; }
    let end = select(HOTTEST, COLDEST, excess > 0.0);
    let room = log(select(far.temperature, end, far.temperature == 0.0) / latest.temperature);
    // Too few keys, or ties that no cooling breaks.
    let is_progress_of_reach = select(params.target_entropy >= log(keys), !has_depth(latest), excess > 0.0);

    var step = room;
    if !is_progress_of_reach && passes < MODELLED_PASSES {
        if !has_depth(latest) {
            step = STRIDE;
        } else if !has_depth(nearest) {
            step = max(step_by_model(spread(rest_of(latest, latest.temperature), keys), excess, room), -STRIDE);
        } else if distance_between(latest, nearest) > NEARBY {
            step = step_by_model(levels(latest, nearest), excess, room);
        } else {
            let rise = entropy_of(latest) - entropy_of(nearest);
            if rise != 0.0 { step = log(nearest.temperature / latest.temperature) * excess / rise; }
        }
    }
    if is_finite(vec4f(step)) && step * room > 0.0 && abs(step) < 0.9999 * abs(room) {
        return clamp(latest.temperature * exp(step), COLDEST, HOTTEST);
    }
    return select(sqrt(latest.temperature * far.temperature), end, far.temperature == 0.0);
}

fn finish(results: u32, temperature: f32, entropy_bits: u32, passes: u32) {
    results_data[results] = bitcast<u32>(temperature);
    results_data[results + 1u] = entropy_bits;
    results_data[results + 2u] = bitcast<u32>(f32(passes));
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    open_segment(group);
    let place = place_of((group - params.first_group) * THREADS + thread);
    if !place.present { return; }
    let progress = row_start(params.progress, place);
    let results = row_start(params.results, place);
    if params.is_after_pass == 0u {
        let next = progress_bits(progress + NEXT);
        temperatures_write(row_start(params.temperatures, place), select(next, bitcast<u32>(1.0), next == 0u));
        return;
    }
    // It finished in an earlier pass.
    if results_data[results + 2u] != 0u { return; }

    let record = row_start(params.records, place);
    let words = bitcast<vec4f>(records_gather(record + vec4u(RECORD_M, RECORD_L, RECORD_T, RECORD_TEMPERATURE)));
    let keys = bitcast<f32>(records_bits(record + RECORD_COUNT));
    let passes = progress_bits(progress + PASSES) + 1u;
    // No temperature changes such a row.
    if abs(words.x) == POISONED || keys < 2.0 {
        finish(results, HOTTEST, select(0u, NAN_BITS, words.x == POISONED), passes);
        return;
    }

    let latest = Trial(words.w, words.y, -LN_2 * words.z);
    let excess = entropy_of(latest) - params.target_entropy;
    let is_at_an_end = select(latest.temperature >= HOTTEST, latest.temperature <= COLDEST, excess > 0.0);
    let tolerance = select(CLOSE_ENOUGH, CLOSE, passes <= PASSES_TO_COME_CLOSE);
    if is_at_an_end || abs(excess) <= tolerance || passes == MOST_PASSES {
        finish(results, latest.temperature, bitcast<u32>(entropy_of(latest)), passes);
        return;
    }

    let near = progress + select(COLD, HOT, excess > 0.0);
    let far = progress + select(HOT, COLD, excess > 0.0);
    let next = next_temperature(latest, trial_at(near), trial_at(far), excess, keys, passes);
    progress_write(progress + PASSES, passes);
    progress_write(progress + NEXT, bitcast<u32>(next));
    progress_write(near, bitcast<u32>(latest.temperature));
    progress_write(near + 1u, bitcast<u32>(latest.weights));
    progress_write(near + 2u, bitcast<u32>(latest.weighted_depths));
}
