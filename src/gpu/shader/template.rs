//! The few directives that shaders may use, each on a line of its own.
//!
//! | directive | effect |
//! | --- | --- |
//! | `#use NAME` | adds a piece from `shaders/common/`, once, ahead of this file |
//! | `#if NAME`, `#if !NAME`, `#else`, `#end` | keeps lines by whether a constant is non-zero |
//! | `#unroll i COUNT` ... `#end` | repeats the lines, each time in a block that opens with `const i` |
//! | `#each LIST` ... `#end` | repeats the lines for each statistic or tensor, with its name in place of `$` |
//!
//! The templates are part of the crate, so a malformed one is a bug, and panics.

use super::Constant;
use std::fmt::Write;

pub fn expand(template: &str, constant: &dyn Fn(&str) -> Constant, wgsl: &mut String) {
    expand_lines(
        &template
            .lines()
            .filter(|line| !line.trim_start().starts_with("#use "))
            .collect::<Vec<_>>(),
        constant,
        wgsl,
    );
}

fn count_of(name: &str, constant: &dyn Fn(&str) -> Constant) -> u32 {
    match constant(name) {
        Constant::Count(count) => count,
        Constant::Flag(flag) => flag.into(),
        _ => panic!("{name} is neither a count nor a flag"),
    }
}

fn expand_lines(mut lines: &[&str], constant: &dyn Fn(&str) -> Constant, wgsl: &mut String) {
    while let Some((line, rest)) = lines.split_first() {
        lines = rest;
        if !line.trim_start().starts_with('#') {
            wgsl.extend([line, "\n"]);
            continue;
        }
        let (body, otherwise);
        (body, otherwise, lines) = split_block(rest);
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["#if", condition] => {
                let name = condition.trim_start_matches('!');
                let holds = (count_of(name, constant) != 0) == (name == condition);
                expand_lines(if holds { body } else { otherwise }, constant, wgsl);
            }
            ["#unroll", index, count] => {
                let mut once = String::new();
                expand_lines(body, constant, &mut once);
                for turn in 0..count.parse().unwrap_or_else(|_| count_of(count, constant)) {
                    writeln!(wgsl, "{{ const {index} = {turn}u;\n{once}}}")
                        .expect("a String takes any write");
                }
            }
            ["#each", list] => {
                let names = match constant(list) {
                    Constant::Statistics(statistics) => statistics.names().collect(),
                    Constant::Names(names) => names.to_vec(),
                    _ => panic!("{list} is not a list"),
                };
                let body = body.join("\n");
                names.iter().for_each(|name| expand(&body.replace('$', name), constant, wgsl));
            }
            _ => panic!("unknown directive `{line}`"),
        }
    }
}

/// The lines up to the block's `#else`, those from there to its `#end`, and those after it.
fn split_block<'a, 's>(lines: &'a [&'s str]) -> (&'a [&'s str], &'a [&'s str], &'a [&'s str]) {
    let (mut depth, mut middle) = (0, None);
    for (at, line) in lines.iter().enumerate() {
        match (line.split_whitespace().next(), depth) {
            (Some("#if" | "#unroll" | "#each"), _) => depth += 1,
            (Some("#else"), 0) => middle = Some(at),
            (Some("#end"), 0) => {
                let otherwise = middle.map_or(&[][..], |middle| &lines[middle + 1..at]);
                return (&lines[..middle.unwrap_or(at)], otherwise, &lines[at + 1..]);
            }
            (Some("#end"), _) => depth -= 1,
            _ => {}
        }
    }
    panic!("a directive lacks its `#end`");
}

#[cfg(test)]
mod tests {
    use super::Constant;
    use crate::spec::Stats;

    #[test]
    fn directives_nest_and_may_be_indented() {
        let template = "#unroll i TWO\n  #if !TWO\nno\n  #else\nyes\n  #end\n#end\nlast";
        let mut wgsl = String::new();
        super::expand(template, &|_| Constant::Count(2), &mut wgsl);
        assert_eq!(wgsl, "{ const i = 0u;\nyes\n}\n{ const i = 1u;\nyes\n}\nlast\n");
    }

    #[test]
    fn each_statistic_gets_the_lines() {
        let (list, mut wgsl) = (Constant::Statistics(Stats::LSE | Stats::ENTROPY), String::new());
        super::expand("#use other\n#each LIST\na.$ + b.$,\n#end", &|_| list, &mut wgsl);
        assert_eq!(wgsl, "a.entropy + b.entropy,\na.lse + b.lse,\n");
    }
}
