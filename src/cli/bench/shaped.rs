//! Runs whose steps are large, slow, or many at once.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use waypost::{Registry, Result, Run, Step, Workflow};

use super::args::Bench;

pub const SHAPED: Workflow<Shape, u64> = Workflow::new("bench.shaped");

#[derive(Serialize, Deserialize)]
pub struct Shape {
    steps: u64,
    bytes: usize,
    width: u64,
    step_ms: u64,
}

impl Shape {
    /// There is none for the plain run that the peers have too.
    pub fn of(&Bench { bytes, width, step_ms, .. }: &Bench, steps: u64) -> Option<Self> {
        (bytes > 0 || width > 1 || step_ms > 0).then_some(Self { steps, bytes, width, step_ms })
    }
}

async fn echo(_: Step, (ms, text): (u64, String)) -> Result<String> {
    if ms > 0 {
        tokio::time::sleep(Duration::from_millis(ms)).await;
    }
    Ok(text)
}

/// Counts the steps that gave their text back.
async fn shaped(run: &Run, Shape { steps, bytes, width, step_ms }: Shape) -> Result<u64> {
    // Digits in no order, so that compression does not flatter the figures.
    let digits = (1..).flat_map(|n: u64| n.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_string().into_bytes());
    let input = (step_ms, digits.take(bytes).map(char::from).collect::<String>());
    let echoes =
        stream::iter(0..steps).map(|_| run.step("echo", &input, echo)).buffer_unordered(width as usize);
    Ok(echoes.try_fold(0, |same, text| std::future::ready(Ok(same + u64::from(text == input.1)))).await?)
}

pub fn register(registry: Registry) -> Registry {
    registry.workflow(SHAPED, shaped)
}
