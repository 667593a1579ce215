//! Models on the disk, and what every file that facekiln writes has in common.

mod crops;
mod description;
mod import;
mod model;
mod onnx;
pub(crate) mod tensor_file;
#[doc(hidden)]
pub mod whole_file;

pub use crops::save_crops;
pub(crate) use description::Description;
pub use description::Threshold;
pub use import::{ImportOptions, Imported, import};
pub(crate) use model::{BATCH_COUNTER, save_model};
pub use model::{LinearClassifier, SavedModel};
pub use onnx::{ONNX_OPSET, Outputs, export_onnx};
#[doc(hidden)]
pub use tensor_file::FileTensors;
