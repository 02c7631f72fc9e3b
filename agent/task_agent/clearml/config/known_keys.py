"""The keys that clearml.conf may hold, and warnings about unknown or misplaced ones."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

# The keys of each section. What a section that is not listed here holds is not checked.
_SECTIONS = {
    "": "api sdk agent environment files task_agent logging env",
    "api.": """api_server web_server files_server credentials auth_token verify_certificate http auth version
        default_version public_ip_ping public_ip_service_urls""",
    "sdk.": """storage metrics network aws google azure log development dataset apply_environment apply_files
        docker_apply_environment_from_vault""",
    "agent.": """abort_callback_max_timeout apply_environment apply_files bootstrap cpu_only crash_on_exception
        cuda_version cudnn_version custom_build_script debug default_docker default_python disable_agent_update_check
        disable_ssh_mount disable_task_docker_override docker_allow_host_environ docker_apply_environment_from_vault
        docker_apt_cache docker_args_allowed_port_range docker_args_extra_precedes_task docker_args_filters
        docker_container_name_format docker_container_name_format_fields docker_force_pull docker_init_bash_script
        docker_install_opencv_libs docker_internal_mounts docker_pip_cache docker_poetry_cache
        docker_preprocess_bash_script docker_use_activated_venv downtime dynamic_gpus_reservation_timeout_sec
        enable_git_ask_pass enable_task_env extra_docker_arguments extra_docker_shell_script forbidden_docker_args
        force_git_root_python_path force_git_ssh_port force_git_ssh_protocol force_git_ssh_user git git_fetch_args
        git_host git_host_match_prefix git_pass git_use_azure_pat git_use_ms_entra_token git_user
        hide_docker_command_env_vars ignore_requested_python_version log_files_buffering package_manager
        pip_download_cache protected_docker_extra_args python_binary reload_config resource_dashboard
        resource_monitoring sanitize_config_printout snug standalone_mode suppress_carriage_return
        task_ping_interval_sec translate_ssh translate_ssl_replacement_scheme truncate_task_output_files uptime
        vcs_cache venv_update venvs_cache venvs_dir worker_id worker_name""",
    "agent.package_manager.": """conda_channels conda_env_as_base_docker conda_full_env_update extra_index_url
        extra_index_url_template extra_pip_install_flags force_original_requirements force_repo_requirements_txt
        force_upgrade nightly_extra_index_url_template nightly_rocm_extra_index_url_template pip_legacy_resolver
        pip_version poetry_files_from_repo_working_dir poetry_install_extra_args poetry_version post_optional_packages
        post_packages priority_optional_packages priority_packages pytorch_resolve rocm_extra_index_url_template
        system_site_packages torch_nightly torch_nightly_page torch_page torch_url_template torch_url_template_prefix
        type use_conda_base_env uv_files_from_repo_working_dir uv_replace_pip uv_run_extra_args uv_sync_extra_args
        uv_sync_locked_if_lock_file uv_unsafe_best_match uv_version""",
}


def unknown_key_warnings(tree: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield a warning for each key that nothing reads, with the place or spelling that was probably meant."""
    known = _SECTIONS[prefix].split()
    for name, value in tree.items():
        key = prefix + name
        if name in known:
            if f"{key}." in _SECTIONS and isinstance(value, Mapping):
                yield from unknown_key_warnings(value, f"{key}.")
        elif homes := [section for section, names in _SECTIONS.items() if name in names.split()]:
            shown = f"{key}.{next(iter(value))}" if isinstance(value, Mapping) and len(value) == 1 else key
            place = f"inside {homes[0][:-1]} {{ }}" if homes[0] else "at the top level"
            yield f"{shown} has no effect there; it belongs {place}, as {homes[0]}{shown.removeprefix(prefix)}"
        elif likely := get_close_matches(name, known, n=1, cutoff=0.8):
            yield f"{key} is unknown and has no effect; did you mean {prefix}{likely[0]}?"
        elif prefix.startswith("agent."):  # other names may serve substitutions, or a newer SDK
            yield f"{key} is unknown and has no effect"
