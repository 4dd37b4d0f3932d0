//! XLA's backend configs as typed values.
//!
//! On an instruction a config is Protocol Buffers JSON. Members that these types do not name are kept, and written
//! back with the rest.
//!
//! ```
//! use hlofuse_hlo_ir::config::{FusionBackendConfig, GpuBackendConfig};
//! use hlofuse_hlo_ir::{BackendConfig, Instruction, Op, Shape};
//!
//! let mut instruction = Instruction::new(Op::AfterAll, Shape::Token, []);
//! instruction.backend_config = Some(BackendConfig::new(r#"{"operation_queue_id":"3"}"#));
//!
//! let mut config: GpuBackendConfig = instruction.config()?;
//! config.fusion_backend_config.get_or_insert_default().kind = FusionBackendConfig::TRITON.into();
//! instruction.set_config(&config);
//!
//! let json = br#"{"fusion_backend_config":{"kind":"__triton"},"operation_queue_id":"3"}"#;
//! assert_eq!(instruction.backend_config, Some(BackendConfig::new(json)));
//! # Ok::<(), hlofuse_hlo_ir::config::ConfigError>(())
//! ```

mod json;
mod messages;

pub(crate) use json::check_depth;
pub use messages::*;

use crate::{BackendConfig, Instruction};

/// An instruction's backend config is not of the type asked for.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the backend config of `{instruction}` cannot be read: {message}")]
#[non_exhaustive]
pub struct ConfigError {
    /// The instruction's name.
    pub instruction: String,
    /// What is wrong, and in which member.
    pub message: String,
}

/// A message that can be an instruction's whole backend config.
pub trait Config: json::Json + Default {}

impl Config for GpuBackendConfig {}
impl Config for Tile {}
impl Config for WhileLoopBackendConfig {}

impl Instruction {
    /// The backend config as a `C`. Having none is the same as having an empty one.
    pub fn config<C: Config>(&self) -> Result<C, ConfigError> {
        let Some(config) = &self.backend_config else { return Ok(C::default()) };
        let config = json::parse(&String::from_utf8_lossy(config.bytes())).and_then(C::from_json);
        config.map_err(|message| ConfigError { instruction: self.name.clone(), message })
    }

    /// The `kind` of the fusion backend config, if there is one, whether or not the members beside it can be read.
    pub fn fusion_config_kind(&self) -> Option<String> {
        let config = json::parse(&String::from_utf8_lossy(self.backend_config.as_ref()?.bytes())).ok()?;
        Some(config.pointer("/fusion_backend_config/kind")?.as_str()?.into())
    }

    /// Replaces the backend config.
    pub fn set_config<C: Config>(&mut self, config: &C) {
        let mut json = config.to_json();
        json.sort_all_objects();
        self.backend_config = Some(BackendConfig::new(json.to_string()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DotAlgorithm, Op, Precision, Shape};

    fn with_config(json: &str) -> Instruction {
        let mut instruction = Instruction::new(Op::AfterAll, Shape::Token, []).named("x");
        instruction.backend_config = Some(BackendConfig::new(json));
        instruction
    }

    fn written(config: &impl Config) -> String {
        let mut instruction = with_config("{}");
        instruction.set_config(config);
        String::from_utf8(instruction.backend_config.unwrap().bytes().into()).unwrap()
    }

    #[test]
    fn every_spelling_reads_the_same() {
        for json in [r#"{"sizes":["4","32"]}"#, "{sizes:[4,32,],}", "{'sizes': [4.0, '32']}"] {
            assert_eq!(with_config(json).config(), Ok(Tile::new([4, 32])), "{json}");
        }
        let config: WhileLoopBackendConfig = with_config(r#"{"knownTripCount":{"n":8}}"#).config().unwrap();
        assert_eq!(config.known_trip_count.unwrap().n, 8);
    }

    #[test]
    fn unknown_members_survive_at_every_level() {
        let json = concat!(
            r#"{"a":[1,null],"fusion_backend_config":{"b":"é\n","#,
            r#""block_level_fusion_config":{"c":true,"num_ctas":1,"num_warps":"4"}}}"#
        );
        assert_eq!(written(&with_config(json).config::<GpuBackendConfig>().unwrap()), json);
    }

    #[test]
    fn a_fusion_config_displaces_the_other_members_of_its_oneof() {
        let mut config: GpuBackendConfig = with_config(r#"{"native_emitter_backend_config":{}}"#).config().unwrap();
        assert_eq!(written(&config), r#"{"native_emitter_backend_config":{}}"#);
        config.fusion_backend_config = Some(FusionBackendConfig::default());
        assert_eq!(written(&config), r#"{"fusion_backend_config":{}}"#);
    }

    #[test]
    fn enums_are_read_by_name_or_number() {
        let json = r#"{"gemm_backend_config":{"alpha_real":1,"epilogue":"BIAS_GELU",
            "precision_config":{"operand_precision":["HIGHEST",1],"algorithm":"ALG_DOT_TF32_TF32_F32"}}}"#;
        let config: GpuBackendConfig = with_config(json).config().unwrap();
        assert_eq!(with_config(&written(&config)).config().as_ref(), Ok(&config));
        let gemm = config.gemm_backend_config.unwrap();
        assert_eq!((gemm.alpha_real, gemm.epilogue), (1.0, Epilogue::BiasGelu));
        assert_eq!(gemm.precision_config.operand_precision, [Precision::Highest, Precision::High]);
        assert_eq!(gemm.precision_config.algorithm, Some(DotAlgorithm::Tf32Tf32F32));
    }

    #[test]
    fn the_kind_can_be_read_beside_a_member_that_cannot() {
        let json = r#"{"fusion_backend_config":{"kind":"__triton","block_level_fusion_config":{"num_warps":WARPS}}}"#;
        assert!(with_config(json).config::<GpuBackendConfig>().unwrap_err().message.contains("num_warps"));
        assert_eq!(with_config(json).fusion_config_kind().as_deref(), Some("__triton"));
    }

    #[test]
    fn errors_name_the_instruction_and_the_member() {
        let json = r#"{"fusion_backend_config":{"block_level_fusion_config":{"num_warps":"four"}}}"#;
        assert_eq!(
            with_config(json).config::<GpuBackendConfig>().unwrap_err().to_string(),
            "the backend config of `x` cannot be read: \
             fusion_backend_config: block_level_fusion_config: num_warps: expected an integer, but found \"four\""
        );
        assert!(with_config(&"[".repeat(100_000)).config::<Tile>().unwrap_err().message.contains("nest"));
    }
}
