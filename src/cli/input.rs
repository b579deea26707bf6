//! JSON arguments: inline, `@FILE`, or `-` for standard input.

use std::fs::File;
use std::io::{self, Read};

use super::failure::Failure;
use crate::Json;
use crate::limits::Problem;

/// The limit is on compact JSON, and a file may be indented.
const ROOM_FOR_WHITE_SPACE: usize = 4;

pub fn json(flag: &str, argument: &str, limit: usize) -> Result<Json, Failure> {
    let (what, text) = match argument.strip_prefix('@') {
        Some(path) => {
            let what = format!("{flag} (the file {path})");
            let text = File::open(path)
                .and_then(|file| read(file, limit))
                .map_err(Failure::io(format!("read {what}")))?;
            (what, text)
        }
        None if argument == "-" => {
            let what = format!("{flag} (standard input)");
            let text = read(io::stdin(), limit).map_err(Failure::io(format!("read {what}")))?;
            (what, text)
        }
        None => (flag.into(), argument.into()),
    };
    let json = Json::parse(text.trim_start_matches('\u{feff}')).map_err(|problem| match problem {
        Problem::Malformed(why) if text.starts_with(char::is_alphabetic) => {
            Problem::Malformed(format!("{why} (a string needs double quotes)"))
        }
        other => other,
    });
    let json = json.map_err(|problem| problem.of(&what))?;
    match json.as_str().len() {
        size if size > limit => Err(Problem::TooLarge { size, limit }.of(what).into()),
        _ => Ok(json),
    }
}

/// Stops reading what could never fit.
fn read(source: impl Read, limit: usize) -> io::Result<String> {
    let (most, mut bytes) = (limit * ROOM_FOR_WHITE_SPACE + 1024, Vec::new());
    if source.take(most as u64 + 1).read_to_end(&mut bytes)? > most {
        return Err(io::Error::other(format!("it is more than {most} bytes, far over the limit of {limit}")));
    }
    String::from_utf8(bytes).map_err(|_| io::Error::other("it is not UTF-8 text; save it as UTF-8"))
}
