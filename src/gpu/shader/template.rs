//! The few directives that shaders may use, each on a line of its own.
//!
//! | directive | effect |
//! | --- | --- |
//! | `#if NAME`, `#if !NAME`, `#else`, `#end` | keeps lines by whether a constant is non-zero |
//! | `#unroll i COUNT` ... `#end` | repeats the lines, each time in a block that opens with `const i` |
//!
//! The templates are part of the crate, so a malformed one is a bug, and panics.

use std::fmt::Write;

pub fn expand(template: &str, constant: &dyn Fn(&str) -> u32, wgsl: &mut String) {
    expand_lines(&template.lines().collect::<Vec<_>>(), constant, wgsl);
}

fn expand_lines(mut lines: &[&str], constant: &dyn Fn(&str) -> u32, wgsl: &mut String) {
    while let Some((line, rest)) = lines.split_first() {
        lines = rest;
        if !line.starts_with('#') {
            wgsl.extend([line, "\n"]);
            continue;
        }
        let (body, otherwise);
        (body, otherwise, lines) = split_block(rest);
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["#if", condition] => {
                let name = condition.trim_start_matches('!');
                let holds = (constant(name) != 0) == (name == condition);
                expand_lines(if holds { body } else { otherwise }, constant, wgsl);
            }
            ["#unroll", index, count] => {
                let mut once = String::new();
                expand_lines(body, constant, &mut once);
                for turn in 0..count.parse().unwrap_or_else(|_| constant(count)) {
                    writeln!(wgsl, "{{ const {index} = {turn}u;\n{once}}}")
                        .expect("a String takes any write");
                }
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
            (Some("#if" | "#unroll"), _) => depth += 1,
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
    #[test]
    fn directives_nest() {
        let template = "#unroll i TWO\n#if !TWO\nno\n#else\nyes\n#end\n#end\nlast";
        let mut wgsl = String::new();
        super::expand(template, &|_| 2, &mut wgsl);
        assert_eq!(wgsl, "{ const i = 0u;\nyes\n}\n{ const i = 1u;\nyes\n}\nlast\n");
    }
}
