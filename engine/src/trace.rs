//! Keeping a run in one trace, across parking and takeover. The context is logged as a W3C
//! `traceparent`, and spans go through `tracing`, so whatever a body traces is nested under its step.

use std::sync::Arc;

pub(crate) use bridge::*;

/// The target of the spans that are for traces alone, and would only clutter a log's lines.
pub const TRACE_TARGET: &str = "waypost::trace";

/// The text if it is a `traceparent`. The specification has a bad one ignored.
pub(crate) fn traceparent(text: &str) -> Option<Arc<str>> {
    let is_hex = |part: &str, length| {
        part.len() == length && part.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    };
    let is_id = |part: &str, length| is_hex(part, length) && part.bytes().any(|byte| byte != b'0');
    let parts: Vec<_> = text.trim().splitn(5, '-').collect();
    matches!(parts[..], ["00", trace, span, flags] if is_id(trace, 32) && is_id(span, 16) && is_hex(flags, 2))
        .then(|| text.trim().into())
}

#[cfg(feature = "otel")]
mod bridge {
    use std::sync::Arc;

    use opentelemetry::Context;
    use opentelemetry::trace::{SpanContext, SpanId, Status, TraceContextExt, TraceFlags, TraceId};
    use tracing::Span;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    /// The span's `traceparent`, if it is being traced.
    pub(crate) fn context_of(span: &Span) -> Option<Arc<str>> {
        let context = span.context();
        let ids = context.span().span_context().clone();
        ids.is_valid()
            .then(|| format!("00-{}-{}-{:02x}", ids.trace_id(), ids.span_id(), ids.trace_flags()).into())
    }

    pub(crate) fn continue_from(span: &Span, traceparent: &str) -> Option<()> {
        let mut parts = traceparent.split('-').skip(1);
        let (trace, parent) = (TraceId::from_hex(parts.next()?).ok()?, SpanId::from_hex(parts.next()?).ok()?);
        let flags = TraceFlags::new(u8::from_str_radix(parts.next()?, 16).ok()?);
        let remote = SpanContext::new(trace, parent, flags, true, Default::default());
        span.set_parent(Context::new().with_remote_span_context(remote)).ok()
    }

    pub(crate) fn rename(span: &Span, name: &str) {
        span.context().span().update_name(name.to_owned());
    }

    /// `kind` is one of the engine's own words, since an error's message is the user's data.
    pub(crate) fn fail(span: &Span, kind: &'static str) {
        span.set_attribute("error.type", kind);
        span.set_status(Status::error(kind));
    }
}

#[cfg(not(feature = "otel"))]
mod bridge {
    use tracing::Span;

    pub(crate) fn context_of(_: &Span) -> Option<std::sync::Arc<str>> {
        None
    }

    pub(crate) fn continue_from(_: &Span, _: &str) -> Option<()> {
        None
    }

    pub(crate) fn rename(_: &Span, _: &str) {}

    pub(crate) fn fail(_: &Span, _: &'static str) {}
}
