// Each thread's list of the TOP keys of largest logit that it has met, largest first. A row's lanes
// merge their lists into its record, after its values: the logits, and then the tokens.

#use floats

#if TOP
struct TopKey {
    logit: f32,
    token: u32,
}

alias TopKeys = array<TopKey, TOP>;

// No hidden key outranks it.
const NO_KEY = TopKey(EMPTY, 0u);

fn no_top_keys() -> TopKeys {
    var list = TopKeys();
#unroll rank TOP
    list[rank] = NO_KEY;
#end
    return list;
}

fn outranks(a: TopKey, b: TopKey) -> bool {
    return (a.logit > b.logit) | ((a.logit == b.logit) & (a.token < b.token));
}

fn either(a: TopKey, b: TopKey, takes_b: bool) -> TopKey {
    return TopKey(select(a.logit, b.logit, takes_b), select(a.token, b.token, takes_b));
}

fn with_top_key(before: TopKeys, key: TopKey) -> TopKeys {
    var list = before;
    var carried = key;
#unroll rank TOP
    let wins = outranks(key, before[rank]);
    list[rank] = either(before[rank], carried, wins);
    carried = either(key, before[rank], wins);
#end
    return list;
}

fn with_top_keys(before: TopKeys, logits: vec4f, tokens: vec4u) -> TopKeys {
    var list = before;
    // Soon few keys are good enough, and fewer still are two of one quad.
    if largest(logits) >= before[TOP - 1u].logit {
        var rest = logits;
        list = with_top_key(list, take_best(&rest, tokens));
        if largest(rest) >= list[TOP - 1u].logit {
            while largest(rest) >= list[TOP - 1u].logit && largest(rest) != EMPTY { list = with_top_key(list, take_best(&rest, tokens)); }
        }
    }
    return list;
}

fn take_best(logits: ptr<function, vec4f>, tokens: vec4u) -> TopKey {
    let is_largest = *logits == vec4f(largest(*logits));
    let best = TopKey(largest(*logits), least(select(vec4u(NONE), tokens, is_largest)));
    *logits = select(*logits, vec4f(EMPTY), is_largest & (tokens == vec4u(best.token)));
    return best;
}
#end
