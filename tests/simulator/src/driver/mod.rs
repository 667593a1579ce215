//! The driver's C interface. Work runs at once, inside the call that queues it.

#![allow(non_snake_case, reason = "the names are the driver's")]

mod collective;
mod device;
mod graph;
mod memory;
mod module;
mod nccl;
mod settings;
mod stream;
mod tensor_map;

use std::cell::RefCell;
use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::card::Card;
use crate::error::{Result, Status, ensure};
use crate::machine::global::GlobalMemory;
use settings::Settings;
pub use {device::*, memory::*, module::*, nccl::*, stream::*, tensor_map::*};

/// Any of the driver's opaque pointers. No two objects ever have the same one.
pub type Handle = usize;
/// A pointer through which a call returns a value.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

struct Driver {
    /// None until `cuInit`.
    card: Option<Card>,
    context: Option<Context>,
}

/// The primary context. Releasing its last reference drops everything in it, a fault included.
struct Context {
    card: Card,
    /// Among the cards of the machine.
    card_number: usize,
    references: usize,
    last_handle: Handle,
    fault: Option<Status>,
    settings: Settings,
    memory: GlobalMemory,
    pinned: HashMap<usize, Vec<u128>>,
    modules: HashMap<Handle, module::Loaded>,
    functions: HashMap<Handle, module::Function>,
    streams: stream::Streams,
}

const CONTEXT_HANDLE: Handle = 1 << 8;
static DRIVER: Mutex<Driver> = Mutex::new(Driver { card: None, context: None });

thread_local! {
    static CURRENT_CONTEXT: std::cell::Cell<Handle> = const { std::cell::Cell::new(0) };
    static LAST_MESSAGE: RefCell<String> = const { RefCell::new(String::new()) };
}

/// The last line that a call on this thread printed.
pub fn last_message() -> String {
    LAST_MESSAGE.with_borrow(String::clone)
}

fn report(outcome: Result) -> Status {
    let Err(error) = outcome else { return Status::Success };
    if !error.message.is_empty() {
        eprintln!("simulator: {}", error.message);
        LAST_MESSAGE.set(error.message);
    }
    error.status
}

fn driver() -> MutexGuard<'static, Driver> {
    DRIVER.lock().unwrap_or_else(PoisonError::into_inner)
}

fn with_context(call: impl FnOnce(&mut Context) -> Result) -> Status {
    report(match driver().context.as_mut().filter(|_| CURRENT_CONTEXT.get() == CONTEXT_HANDLE) {
        None => Err(Status::InvalidContext.because("this thread has no current context")),
        Some(Context { fault: Some(status), .. }) => Err(status.because("")),
        Some(context) => call(context),
    })
}

fn put<T>(out: Out<T>, value: T) -> Result {
    out.ok_or_else(|| Status::InvalidValue.because("a null pointer for a result"))?.write(value);
    Ok(())
}

fn find<T>(objects: &mut HashMap<Handle, T>, handle: Handle) -> Result<&mut T> {
    objects
        .get_mut(&handle)
        .ok_or_else(|| Status::InvalidHandle.because(format!("unknown handle {handle:#x}")))
}

fn remove<T>(objects: &mut HashMap<Handle, T>, handle: Handle) -> Result {
    find(objects, handle)?;
    objects.remove(&handle);
    Ok(())
}

fn check_pointer<T>(pointer: *const T) -> Result {
    ensure!(!pointer.is_null(), InvalidValue, "a null pointer");
    Ok(())
}

impl Context {
    fn new(card: Card, card_number: usize, settings: Settings) -> Self {
        Self {
            card,
            card_number,
            references: 0,
            last_handle: CONTEXT_HANDLE,
            fault: None,
            settings,
            memory: GlobalMemory::default(),
            pinned: HashMap::new(),
            modules: HashMap::new(),
            functions: HashMap::new(),
            streams: stream::Streams::new(),
        }
    }

    fn new_handle(&mut self) -> Handle {
        self.last_handle += 1;
        self.last_handle
    }
}
