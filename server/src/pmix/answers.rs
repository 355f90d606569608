//! Gives the engine's answers to libpmix.

use super::callbacks::{answer_infos, answer_modex};
use super::{info::Infos, namespace, server::Server, tickets::Callback};
use crate::{heap, sys};
use bytes::Bytes;
use fenceline_common::step::{Failure, Loss};
use fenceline_common::{Reply, Ticket};
use std::time::Instant;

fn status_of(failure: &Failure) -> sys::pmix_status_t {
    match failure {
        Failure::RankLost(_, Loss::Finished(_)) | Failure::StepGone(_) | Failure::NodeLost(_) => {
            sys::PMIX_ERR_UNREACH
        }
        Failure::RankLost(..) | Failure::Incomplete(_) => sys::PMIX_ERR_PROC_TERM_WO_SYNC,
        Failure::Timeout => sys::PMIX_ERR_TIMEOUT,
        Failure::CollectMismatch { .. }
        | Failure::MembershipMismatch(..)
        | Failure::NoSuchRank(_)
        | Failure::NotAMember
        | Failure::MixedProtocols
        | Failure::ForeignNamespace => sys::PMIX_ERR_BAD_PARAM,
        Failure::Unsupported => sys::PMIX_ERR_NOT_SUPPORTED,
        Failure::NotFound | Failure::NoSuchGroup => sys::PMIX_ERR_NOT_FOUND,
        Failure::DuplicateName => sys::PMIX_ERR_DUPLICATE_KEY,
        Failure::SpawnFailed => sys::PMIX_ERR_JOB_FAILED_TO_LAUNCH,
        Failure::OutOfContextIds(_)
        | Failure::TooManyNames
        | Failure::TooLarge { .. }
        | Failure::RankDataTooLarge(_)
        | Failure::TooManyEarlyRounds(_)
        | Failure::TooManyRequests(_)
        | Failure::TooManyCalls(_) => sys::PMIX_ERR_OUT_OF_RESOURCE,
        Failure::Ending => sys::PMIX_ERR_LOST_CONNECTION,
    }
}

impl Server {
    pub fn answer(&'static self, ticket: Ticket, result: Result<Reply, Failure>) {
        let is_collective = matches!(result, Ok(Reply::Collective { .. }));
        // A repeated upcall is recognised by the ticket of the first. That ticket is therefore taken out on
        // libpmix's own thread, where no upcall can be under way.
        if self.tickets.may_be_repeated(ticket) {
            self.on_progress_thread(move |server| server.answer_now(ticket, result));
        } else {
            self.answer_now(ticket, result);
        }
        if is_collective {
            heap::trim_once();
        }
    }

    fn answer_now(&'static self, ticket: Ticket, result: Result<Reply, Failure>) {
        let Some((callback, context)) = self.tickets.take(ticket) else { return };
        // The ranks are gone, and libpmix may have freed the record of a collective that lost one.
        if result == Err(Failure::Ending) {
            return;
        }
        let status = result.as_ref().map_or_else(status_of, |_| sys::PMIX_SUCCESS);
        match callback {
            Callback::Modex(callback) => answer_modex(callback, context, status, data_of(result)),
            Callback::OtherStep(callback, namespace) => {
                if !matches!(result, Ok(Reply::Data(_))) {
                    self.mark_as_remote(&namespace);
                }
                answer_modex(callback, context, status, data_of(result));
                // libpmix may repeat the get before it has read the answer. A placeholder with the same context
                // lets the repeat be recognised until then.
                let placeholder = self.tickets.insert(Callback::Op(None), context.0);
                self.on_progress_thread(move |_| drop(self.tickets.take(placeholder)));
            }
            Callback::Op(callback) => self.answer_op(callback, context, status),
            Callback::OpUntil(callback, freed_at) => self.on_progress_thread(move |_| {
                let context = context;
                if let Some(callback) = callback
                    && Instant::now() < freed_at
                {
                    // SAFETY: this is the upcall's own callback and context, and libpmix's timer has not fired.
                    unsafe { callback(status, context.0) };
                }
            }),
            Callback::Group(callback, members) => {
                let results = match result {
                    Ok(Reply::Collective { data, context_id }) => {
                        self.group_results(members, &data.joined(), context_id)
                    }
                    _ => Infos::default(),
                };
                answer_infos(callback, context, status, results);
            }
            Callback::Done(callback) => {
                self.on_progress_thread(move |_| answer_infos(callback, context, status, Infos::default()))
            }
            Callback::Lookup(callback) => {
                let names = if let Ok(Reply::Names(names)) = result { names } else { Vec::new() };
                self.on_progress_thread(move |_| self.answer_lookup(callback, context, status, &names));
            }
            Callback::Query(pending) => self.continue_query(pending, context, result.ok()),
            Callback::Spawn(callback) => {
                let mut child =
                    namespace::proc(if let Ok(Reply::Spawned(name)) = &result { name } else { "" }, 0);
                if let Some(callback) = callback {
                    // SAFETY: this is the upcall's own callback and context, and libpmix copies the name.
                    unsafe { callback(status, child.nspace.as_mut_ptr(), context.0) };
                }
            }
        }
    }
}

fn data_of(result: Result<Reply, Failure>) -> Bytes {
    match result {
        Ok(Reply::Collective { data, .. } | Reply::Data(data)) => data.joined(),
        _ => Bytes::new(),
    }
}
