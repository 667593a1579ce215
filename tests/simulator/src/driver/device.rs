//! The device, its context and the names of errors.

use std::ffi::c_char;

use super::{
    CONTEXT_HANDLE, CURRENT_CONTEXT, Context, Handle, Out, Settings, check_pointer, driver, put, report,
    with_context,
};
use crate::card::{Card, visible_cards};
use crate::error::{Result, Status, ensure};

const DRIVER_VERSION: i32 = 13000;

fn card(device: i32) -> Result<Card> {
    ensure!((device as usize) < visible_cards()?.len(), InvalidDevice, "");
    driver().card.ok_or_else(|| Status::NotInitialized.because("cuInit has not been called"))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(_flags: u32) -> Status {
    report(Card::from_environment().and_then(|card| {
        ensure!(!visible_cards()?.is_empty(), NoDevice, "");
        driver().card = Some(card);
        Ok(())
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDriverGetVersion(version: Out<i32>) -> Status {
    report(put(version, DRIVER_VERSION))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorName(code: u32, name: Out<*const c_char>) -> Status {
    Status::name_of(code).map_or(Status::InvalidValue, |known| report(put(name, known.as_ptr())))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorString(code: u32, text: Out<*const c_char>) -> Status {
    cuGetErrorName(code, text)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetCount(count: Out<i32>) -> Status {
    report(card(0).and_then(|_| put(count, visible_cards()?.len() as i32)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> Status {
    report(card(ordinal).and_then(|_| put(device, ordinal)))
}

/// # Safety
/// `name` must have room for `length` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDeviceGetName(name: *mut u8, length: i32, device: i32) -> Status {
    report(check_pointer(name).and(card(device)).and_then(|card| {
        ensure!(length > 0, InvalidValue, "no room for the name");
        let mut text = format!("simulator of {} (sm_{})", card.model, card.arch).into_bytes();
        text.truncate(length as usize - 1);
        text.push(0);
        // SAFETY: the text is at most `length` bytes long.
        unsafe { name.copy_from_nonoverlapping(text.as_ptr(), text.len()) };
        Ok(())
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetAttribute(value: Out<u32>, attribute: u32, device: i32) -> Status {
    let unknown = || Status::NotSupported.because(format!("device attribute {attribute} is not supported"));
    report(card(device).and_then(|card| put(value, card.attribute(attribute).ok_or_else(unknown)?)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: i32) -> Status {
    report(card(device).and_then(|card| put(bytes, card.memory_bytes)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) -> Status {
    report(card(device).and_then(|card| {
        let (settings, number) = (Settings::from_environment()?, visible_cards()?[device as usize]);
        let mut driver = driver();
        let only = driver.context.get_or_insert_with(|| Context::new(card, number, settings));
        ensure!(only.card_number == number, NotSupported, "a process can use only one card");
        only.references += 1;
        put(context, CONTEXT_HANDLE)
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRelease_v2(_device: i32) -> Status {
    let mut driver = driver();
    let Some(context) = &mut driver.context else { return Status::InvalidContext };
    context.references -= 1;
    driver.context.take_if(|context| context.references == 0);
    Status::Success
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetCurrent(context: Out<Handle>) -> Status {
    report(put(context, CURRENT_CONTEXT.get()))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetCurrent(context: Handle) -> Status {
    CURRENT_CONTEXT.set(context);
    Status::Success
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSynchronize() -> Status {
    with_context(|context| context.streams.forbid_captures("cuCtxSynchronize", |_| true))
}
