"""Every flag has a test that observes its effect, and that runs in CI."""

import ast
import re
from pathlib import Path

import pytest

from runner.core.options.table import FLAGS

# By file, and then by how the test's name begins.
OBSERVERS = {
    "gpu/test_any_gpu.py": {"a_transformer_takes_ids": "device dynamic"},
    "gpu/test_vulkan.py": {"each_switch_reaches_the_loader": "vulkan_debug_utils vulkan_validation_layers"},
    "gpu/test_cuda.py": {"the_target_comes_from_the_device": "device_id use_cuda"},
    "gpu/test_kernels.py": {"a_lower_precision_is_used": "dtype enable_tf32"},
    "gpu/test_targets.py": {"a_build_for_a_missing_gpu": "target"},
    "runner/codegen/test_iree_compile.py": {"compile_args_reach": "additional_compile_args"},
    "runner/builder/test_fallback.py": {
        "a_forced_convolution": "enable_conv_transform",
        "the_time_limit": "compile_timeout",
        "a_failure_is_told_at_once": "bisect_timeout",
        "the_tolerance_that_a_failure_names": "rtol atol",
    },
    "runner/builder/catalogue/test_resolve.py": {
        "a_listed_file_is_followed": "catalogue",
        "why_and_use_cached_model": "use_cached_model",
    },
    "runner/cli/test_main.py": {
        "compile_then_run": "inputs save_outputs num_iterations",
        "check_reports": "reproducer_dir",
        "run_and_bench_take_the_other_modes": "compile_export_mode",
        "unverified_is_null": "verify",
        "a_file_and_a_cache_are_named": "model local_tank_cache",
    },
    "runner/builder/diagnosis/test_tensors.py": {"dynamic_sizes": "enable_tensor_debug debug_data_dir"},
    "runner/api/diffusion/test_generation.py": {
        "each_setting_changes": "ckpt prompt negative_prompt num_inference_steps height width guidance_scale",
        "each_component_is_compiled": "output_file",
        "a_checkpoint_keeps_its_precision": "disable_bf16",
        "hopper_gets_float8": "disable_quant",
    },
    "runner/api/generation/test_text.py": {
        "the_command_streams": "chat max_new_tokens max_length",
        "sampling_flags_reach": "tokenizer temperature top_k top_p repetition_penalty",
        "a_sound_file": "audio language",
        "bench_profile_and_the_tank": "task",
    },
    "runner/api/dynamo/test_backend.py": {"frozen_weights": "frozen"},
    "runner/perf/bench/test_driver.py": {
        "a_benchmark_has_a_row": "onnx_bench",
        "an_ablation": "ablate",
        "a_profile_that_fails": "report",
        "warm_up_calls": "num_warmup_iterations",
    },
    "runner/perf/bench/test_trace.py": {"a_trace_has_the_build": "trace_file"},
    "runner/perf/dispatches/test_dumps.py": {"dumps_are_ranked": "dispatch_benchmarks dispatch_benchmarks_dir"},
    "runner/perf/dispatches/test_profile.py": {"a_dynamic_bundle": "batch_size"},
    "runner/graph/passes/test_pipeline.py": {"the_convolution_flags": "use_winograd enable_img2col_transform"},
    "runner/graph/passes/test_padding.py": {"skip_padding_returns": "skip_padding"},
    "runner/runtime/test_contents.py": {"the_tanks_weights": "mmap"},
    "runner/runtime/test_devices.py": {
        "a_numa_node": "numa_node_id",
        "each_thread_count": "task_topology_max_group_count",
        "runtime_args_reach": "additional_runtime_args",
        "the_debug_allocator": "device_allocator",
    },
    "runner/frontend/test_hub.py": {
        "a_checkpoints_own_code": "trust_remote_code",
        "a_class_may_be_chosen": "class_name",
        "random_weights_need": "random_weights seed",
    },
    "runner/frontend/test_python.py": {"a_module_and_from": "module pretrained", "shapes_may_be_named": "input_shape"},
    "runner/perf/profiler/test_profiler.py": {"the_command_line_runs": "profile_config"},
    "runner/graph/quantization/test_scheme.py": {
        "a_file_names_an_onnx": "quant_file",
        "ranges_are_found": "activation_ranges",
    },
    "runner/core/test_recipes.py": {
        "a_switch_takes": "disable_channels_last disable_fused_projections disable_fa3 disable_graph_fusion",
        "ceilings_and_architectures": "disable_avx512 disable_avx_fma3 use_x86 use_arm",
        "wg_level_chooses": "wg_level",
    },
    "runner/tuning/precision/test_limits.py": {"the_commands_tune_and_check": "max_error metric export_quant_file"},
    "runner/tuning/test_cluster.py": {"a_killed_worker": "scheduler"},
    "runner/tuning/test_tuner.py": {
        "a_winner_serves": "model_config_path import_algo_file export_algo_file disable_inductor_tuning_flags",
        "an_interrupted_search": "tuning_level",
        "quick_select": "quick_select",
    },
    "tank/test_documents.py": {"the_configuration_may_be": "tank_config"},
    "tank/test_push.py": {"a_push_that_fails": "tank_credentials", "only_what_was_built_here": "signing_key"},
    "tank/test_remotes.py": {
        "a_name_is_refreshed": "update_tank force_update_tank offline",
        "a_prefix_is_a_folder": "amdshark_prefix",
        "a_trusted_key_or": "tank_url trust_remote trusted_key",
    },
    "tank/test_upkeep.py": {"a_configured_size": "max_tank_size"},
}


@pytest.mark.parametrize("flag", FLAGS.values(), ids=FLAGS)
def test_a_test_observes_it(flag):
    places = [(file, start) for file, own in OBSERVERS.items() for start in own if flag.name in own[start].split()]
    assert len(places) == 1, "Name one test that observes this flag."
    ((file, start),) = places
    functions = ast.parse((Path(__file__).parent / file).read_text()).body
    (test,) = (item for item in functions if getattr(item, "name", "").startswith(f"test_{start}"))
    assert not {"pytest.mark.thorough", "pytest.mark.hardware"} & set(map(ast.unparse, test.decorator_list))
    assert re.search(rf"(?:\b|__|no_)(?:{'|'.join((flag.name, *flag.aliases))})\b", ast.unparse(test).replace("-", "_"))
