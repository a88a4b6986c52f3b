// Plain sums and maxima over the `lanes` neighbouring threads that share an item, in a fixed order.

#use floats

var<workgroup> lane_values: array<vec4f, THREADS>;

// Sums the components that `is_sum` names, and takes the maximum of the rest. Lane 0 gets the result.
fn combine_lanes(own: vec4f, is_sum: vec4<bool>, thread: u32, lanes: u32) -> vec4f {
    var value = own;
    for (var half = lanes / 2u; half > 0u; half /= 2u) {
        lane_values[thread] = value;
        workgroupBarrier();
        if thread % lanes < half {
            let other = lane_values[thread + half];
            value = select(max(value, other), value + other, is_sum);
        }
        workgroupBarrier();
    }
    return value;
}

fn sum_lanes(own: vec4f, thread: u32, lanes: u32) -> vec4f {
    return combine_lanes(own, vec4(true), thread, lanes);
}
