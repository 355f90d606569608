//! Events and log texts.

use crate::pmix::buffer::{Unpacked, pack_entries};
use crate::pmix::info::{self, Directives, Infos, Value};
use crate::pmix::server::{Server, with_server};
use crate::pmix::tickets::{Callback, CallbackData};
use crate::pmix::{callbacks::release, namespace};
use crate::{channel::send, sys};
use fenceline_common::step::{RankSet, limits};
use fenceline_common::{EventBody, Report, Stream};
use fenceline_common::{Request, channel::Notice};
use std::ffi::{CStr, c_void};

/// libpmix's own mark on an event that it has seen.
const SEEN_BY_SERVER: &CStr = c"pmix.srvr.internal.notify";
const LOG_DIRECTIVES: &[&CStr] =
    &[sys::PMIX_LOG_ONCE, sys::PMIX_LOG_SOURCE, sys::PMIX_LOG_AGG, sys::PMIX_LOG_KEY, sys::PMIX_LOG_VAL];

/// libpmix 4 frees the context as soon as this returns, so the callback is never used.
pub unsafe extern "C" fn notify(
    code: sys::pmix_status_t,
    source: *const sys::pmix_proc_t,
    range: sys::pmix_data_range_t,
    info: *mut sys::pmix_info_t,
    info_count: usize,
    _: sys::pmix_op_cbfunc_t,
    _: *mut c_void,
) -> sys::pmix_status_t {
    with_server(|server| {
        // SAFETY: libpmix's arguments are valid during the call.
        let (rank, entries) = unsafe { (server.own_rank(source), Directives::new(info, info_count)) };
        let targets = || {
            entries
                .iter()
                .filter(|entry| entry.key() == sys::PMIX_EVENT_CUSTOM_RANGE)
                .flat_map(|entry| entry.procs())
        };
        let whole_job = match i32::from(range) {
            sys::PMIX_RANGE_NAMESPACE => false,
            sys::PMIX_RANGE_CUSTOM => targets()
                .any(|target| info::text_in(&target.nspace).to_bytes() != server.step.namespace.as_bytes()),
            sys::PMIX_RANGE_SESSION | sys::PMIX_RANGE_GLOBAL | sys::PMIX_RANGE_UNDEF => true,
            _ => return sys::PMIX_OPERATION_SUCCEEDED,
        };
        let Some(rank) = rank else { return sys::PMIX_OPERATION_SUCCEEDED };
        let packed =
            pack_entries(server.libpmix, entries.iter().filter(|entry| entry.key() != SEEN_BY_SERVER));
        let Some(info) = packed.filter(|packed| packed.len() <= limits::EVENT_BYTES) else {
            let text = format!(
                "an event of rank {rank} stays on its node: it cannot be packed within the limit of {} bytes",
                limits::EVENT_BYTES
            );
            send(Notice::Warning(text));
            return sys::PMIX_ERR_OUT_OF_RESOURCE;
        };
        let event = EventBody { code, range, source: (server.step.namespace.clone(), rank.0), info };
        server.request_without_answer(Request::Notify { event, whole_job });
        sys::PMIX_OPERATION_SUCCEEDED
    })
}

/// There is nothing to arrange, but without this upcall libpmix refuses handlers for system events.
pub unsafe extern "C" fn register(
    _: *mut sys::pmix_status_t,
    _: usize,
    _: *const sys::pmix_info_t,
    _: usize,
    _: sys::pmix_op_cbfunc_t,
    _: *mut c_void,
) -> sys::pmix_status_t {
    sys::PMIX_OPERATION_SUCCEEDED
}

pub unsafe extern "C" fn log(
    _: *const sys::pmix_proc_t,
    data: *const sys::pmix_info_t,
    data_count: usize,
    directives: *const sys::pmix_info_t,
    directive_count: usize,
    callback: sys::pmix_op_cbfunc_t,
    context: *mut c_void,
) {
    with_server(|server| {
        // SAFETY: libpmix's arguments are valid during the call.
        let (data, directives) =
            unsafe { (Directives::new(data, data_count), Directives::new(directives, directive_count)) };
        match reports(data, directives) {
            Ok(reports) => server.request(Callback::Op(callback), context, Request::Log(reports)),
            Err(status) => {
                if status == sys::PMIX_ERR_OUT_OF_RESOURCE {
                    let text =
                        format!("a rank's log text is past the limit of {} bytes", limits::EVENT_BYTES);
                    send(Notice::Warning(text));
                }
                server.answer_op(callback, CallbackData(context), status);
                status
            }
        }
    });
}

fn reports(data: Directives<'_>, directives: Directives<'_>) -> Result<Vec<Report>, sys::pmix_status_t> {
    // Open MPI names each help text, so that it is shown once however many ranks meet the problem.
    let text_of = |key| directives.get(key).and_then(|entry| entry.text());
    let aggregated = directives.get(sys::PMIX_LOG_AGG).is_none_or(|entry| entry.flag());
    let topic = text_of(sys::PMIX_LOG_KEY)
        .zip(text_of(sys::PMIX_LOG_VAL))
        .filter(|_| aggregated)
        .map(|name| format!("{name:?}"));
    let channels = [(sys::PMIX_LOG_STDERR, Stream::Stderr), (sys::PMIX_LOG_STDOUT, Stream::Stdout)];
    let report = |entry: info::Entry<'_>| {
        let stream = channels.iter().find(|channel| channel.0 == entry.key())?.1;
        let text = entry.text()?.to_string_lossy();
        let line_end = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
        Some(Report { stream, topic: topic.clone(), text: format!("{text}{line_end}") })
    };
    let most = if directives.flag(sys::PMIX_LOG_ONCE) { 1 } else { usize::MAX };
    let reports: Vec<_> = data.iter().filter_map(report).take(most).collect();
    if reports.is_empty()
        || directives.require_more_than(LOG_DIRECTIVES)
        || data.require_more_than(&channels.map(|channel| channel.0))
    {
        Err(sys::PMIX_ERR_NOT_SUPPORTED)
    } else if reports
        .iter()
        .map(|report| report.text.len() + report.topic.as_ref().map_or(0, String::len))
        .sum::<usize>()
        > limits::EVENT_BYTES
    {
        Err(sys::PMIX_ERR_OUT_OF_RESOURCE)
    } else {
        Ok(reports)
    }
}

impl Server {
    /// Gives another node's event to the local ranks.
    pub fn raise(&self, event: &EventBody) {
        let unpacked = Unpacked::new(self.libpmix, &event.info);
        let mut infos = Infos::default();
        for entry in unpacked.directives().iter() {
            infos.borrow(entry.key(), entry);
        }
        infos.hold(unpacked);
        self.notify_ranks(event.code, &namespace::proc(&event.source.0, event.source.1), event.range, infos);
    }

    /// Raises one event for each lost rank. The rank is also the event's source, because Open MPI's fault
    /// tolerance takes every process that the event names for a lost one.
    pub fn announce_losses(&self, namespace: &str, ranks: &RankSet) {
        for victim in ranks.iter().map(|rank| namespace::proc(namespace, rank.0)) {
            let infos = Infos::default().with(sys::PMIX_EVENT_AFFECTED_PROC, Value::Proc(victim.into()));
            self.notify_ranks(sys::PMIX_ERR_PROC_TERM_WO_SYNC, &victim, sys::PMIX_RANGE_LOCAL as u8, infos);
        }
    }

    fn notify_ranks(&self, code: sys::pmix_status_t, source: &sys::pmix_proc_t, range: u8, mut infos: Infos) {
        unsafe extern "C" fn sent(_: sys::pmix_status_t, infos: *mut c_void) {
            // SAFETY: libpmix calls this once, with the pointer that it was given.
            unsafe { release::<Infos>(infos) }
        }
        // From libpmix 6 on the source is read later, on libpmix's thread.
        let source: *const sys::pmix_proc_t = infos.keep(*source);
        let (info, count) = infos.raw();
        // SAFETY: the array and the source live until `sent`.
        unsafe {
            self.libpmix.PMIx_Notify_event(
                code,
                source,
                range,
                info,
                count,
                Some(sent),
                Box::into_raw(Box::new(infos)).cast(),
            )
        };
    }
}
