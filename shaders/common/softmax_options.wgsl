// A row's temperature and sink, each from a tensor or else the same for all rows.

#use packed_inputs

fn temperature_of(place: Place) -> f32 {
    if params.temperatures.offset == NONE { return params.temperature; }
    return bitcast<f32>(packed_of_row(params.temperatures, place));
}

fn sink_of(place: Place) -> f32 {
    if params.sinks == NONE { return params.sink; }
    return bitcast<f32>(packed_of_head(params.sinks, place.head));
}
