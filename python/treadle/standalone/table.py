"""The original's stand-alone GEMMs and their kin: the parameters of each class, its `execute` and its wrapper."""

from treadle.api_base import EntryPoint

from . import attention, dense, grouped, norm, outputs

_TILES = "mma_tiler_mn=(256, 256), cluster_shape_mn?"
_GROUPED_TUNING = f"{_TILES}, sf_vec_size=16, vector_f32=False, m_aligned=256"
_QUANTIZED_SAMPLES = "@sfd_row?, @sfd_col?, @amax?, @norm_const?"
_QUANTIZED = "sfd_row*?, sfd_col*?, amax*?, norm_const*?"
_POINTERS = "b_ptrs?, sfb_ptrs?, n?, b_dtype?, b_major='k', norm_const*?"
_WINDOW = "is_causal=False, window_size=(-1, -1), scale_softmax?"
_GLU_OUTPUTS = outputs.grouped("c d d_col amax sfd_row sfd_col", 0.5)
_DGLU_OUTPUTS = outputs.grouped("d_row d_col dprob dbias amax sfd_row sfd_col", 2)

ENTRY_POINTS = [
    EntryPoint(
        "GemmAmaxSm100",
        "gemm_amax_wrapper_sm100",
        dense.amax,
        outputs.gemm_amax,
        "@a, @b, @sfa, @sfb, @c, @amax, acc_dtype=float32, mma_tiler_mn=(128, 128), cluster_shape_mn=(1, 1), "
        "sf_vec_size=32",
        "a*, b*, sfa*, sfb*, c*, amax*, current_stream?",
        "a*, b*, sfa*, sfb*, c_major='n', c_dtype=float32, acc_dtype=float32, mma_tiler_mn=(128, 128), "
        "cluster_shape_mn=(1, 1), sf_vec_size=32, stream?",
    ),
    EntryPoint(
        "GemmSwigluSm100",
        "gemm_swiglu_wrapper_sm100",
        dense.swiglu,
        outputs.gemm_swiglu,
        "@a, @b, @ab12, @c, alpha=1.0, acc_dtype=float32, mma_tiler_mn=(128, 128), cluster_shape_mn?, @sfa?, @sfb?,"
        " @amax?, @sfc?, @norm_const?, sf_vec_size=16, vector_f32=False, ab12_stages=4",
        "a*, b*, ab12*, c*, sfa*?, sfb*?, amax*?, sfc*?, norm_const*?, alpha=1.0, current_stream?",
        "a*, b*, alpha=1.0, c_major='n', ab12_dtype=float32, c_dtype=float16, acc_dtype=float32, mma_tiler_mn=(128,"
        " 128), cluster_shape_mn?, sfa*?, sfb*?, norm_const*?, sf_vec_size=16, vector_f32=False, ab12_stages=4, "
        "stream?",
    ),
    EntryPoint(
        "GemmSreluSm100",
        "gemm_srelu_wrapper_sm100",
        dense.srelu,
        outputs.gemm_srelu,
        f"@a, @b, @c, @d, @sfa, @sfb, @prob, @sfd?, @amax?, @norm_const?, alpha=1.0, acc_dtype=float32, {_TILES}, "
        "sf_vec_size=16, vector_f32=False",
        "a*, b*, c*, d*, sfa*, sfb*, prob*, sfd*?, amax*?, norm_const*?, alpha?, current_stream?",
        "a*, b*, sfa*, sfb*, prob*, alpha=1.0, c_major='n', c_dtype=bfloat16, d_dtype=bfloat16, acc_dtype=float32, "
        f"{_TILES}, norm_const*?, sf_vec_size=16, vector_f32=False, stream?",
    ),
    EntryPoint(
        "GemmDsreluSm100",
        "gemm_dsrelu_wrapper_sm100",
        dense.dsrelu,
        outputs.gemm_dsrelu,
        "@a, @b, @c, @d, @dprob, @sfa, @sfb, @prob, @sfd?, @amax?, @norm_const?, alpha=1.0, acc_dtype=float32, "
        f"{_TILES}, sf_vec_size=16, vector_f32=False",
        "a*, b*, c*, d*, dprob*, sfa*, sfb*, prob*, sfd*?, amax*?, norm_const*?, alpha?, current_stream?",
        f"a*, b*, c*, sfa*, sfb*, prob*, alpha=1.0, d_major='n', d_dtype=bfloat16, acc_dtype=float32, {_TILES}, "
        "norm_const*?, sf_vec_size=16, vector_f32=False, stream?",
    ),
    EntryPoint(
        "GroupedGemmQuantSm100",
        "grouped_gemm_quant_wrapper_sm100",
        grouped.quant,
        outputs.grouped("d d_col amax sfd_row sfd_col"),
        "@a, @sfa, @padded_offsets, @alpha, @d, @d_col?, @b?, @sfb?, @bias?, num_experts?, b_shape?, b_dtype?, "
        f"{_QUANTIZED_SAMPLES}, @prob?, acc_dtype=float32, {_GROUPED_TUNING}, discrete_col_sfd=False, b_major='k', "
        "use_dynamic_sched=False",
        f"a*, sfa*, padded_offsets, alpha*, d*, b*?, sfb*?, bias*?, b_ptrs?, sfb_ptrs?, d_col*?, {_QUANTIZED}, "
        "prob*?, current_stream?",
        f"a*, sfa*, padded_offsets, alpha*, b*?, sfb*?, bias*?, {_POINTERS}, prob*?, acc_dtype=float32, "
        f"d_dtype=bfloat16, cd_major='n', {_GROUPED_TUNING}, discrete_col_sfd=False, use_dynamic_sched=False, "
        "current_stream?",
    ),
    EntryPoint(
        "GroupedGemmSwigluSm100",
        "grouped_gemm_swiglu_wrapper_sm100",
        grouped.glu,
        _GLU_OUTPUTS,
        f"@a, @b, @c, @d, @sfa, @sfb, @padded_offsets, @alpha, @d_col, {_QUANTIZED_SAMPLES}, @prob?, "
        f"acc_dtype=float32, {_GROUPED_TUNING}, discrete_col_sfd=False",
        f"a*, b*, c*, d*, sfa*, sfb*, padded_offsets, alpha*, d_col*?, {_QUANTIZED}, prob*?, current_stream?",
        "a*, b*, sfa*, sfb*, padded_offsets, alpha*, norm_const*?, prob*?, acc_dtype=float32, c_dtype=bfloat16, "
        f"d_dtype=bfloat16, cd_major='n', {_GROUPED_TUNING}, discrete_col_sfd=False, current_stream?",
    ),
    EntryPoint(
        "GroupedGemmGluSm100",
        "grouped_gemm_glu_wrapper_sm100",
        grouped.glu,
        _GLU_OUTPUTS,
        "@a, @c, @d, @sfa, @padded_offsets, @alpha, @d_col, @b?, @sfb?, @bias?, num_experts?, b_shape?, b_dtype?, "
        f"{_QUANTIZED_SAMPLES}, @prob?, acc_dtype=float32, {_GROUPED_TUNING}, discrete_col_sfd=False, "
        "act_func='swiglu', b_major='k', use_dynamic_sched=False",
        f"a*, c*, d*, sfa*, padded_offsets, alpha*, b*?, sfb*?, bias*?, b_ptrs?, sfb_ptrs?, d_col*?, {_QUANTIZED}, "
        "prob*?, current_stream?",
        f"a*, sfa*, padded_offsets, alpha*, b*?, sfb*?, bias*?, {_POINTERS}, prob*?, acc_dtype=float32, "
        f"c_dtype=bfloat16, d_dtype=bfloat16, cd_major='n', {_GROUPED_TUNING}, discrete_col_sfd=False, "
        "act_func='swiglu', use_dynamic_sched=False, current_stream?",
    ),
    EntryPoint(
        "DiscreteGroupedGemmSwigluSm100",
        "discrete_grouped_gemm_swiglu_wrapper_sm100",
        grouped.glu,
        _GLU_OUTPUTS,
        "@a, num_experts, b_shape, b_dtype, @c, @d, @sfa, @padded_offsets, @alpha, @d_col, @bias?, "
        f"{_QUANTIZED_SAMPLES}, @prob?, acc_dtype=float32, {_GROUPED_TUNING}, discrete_col_sfd=False, "
        "act_func='swiglu', b_major='k', use_dynamic_sched=False",
        f"a*, b_ptrs, c*, d*, sfa*, sfb_ptrs, padded_offsets, alpha*, bias*?, d_col*?, {_QUANTIZED}, prob*?, "
        "current_stream?",
        "a*, b_ptrs, sfa*, sfb_ptrs, padded_offsets, alpha*, n, b_dtype, bias*?, norm_const*?, prob*?, "
        f"acc_dtype=float32, c_dtype=bfloat16, d_dtype=bfloat16, cd_major='n', {_GROUPED_TUNING}, "
        "discrete_col_sfd=False, act_func='swiglu', b_major='k', use_dynamic_sched=False, current_stream?",
    ),
    EntryPoint(
        "GroupedGemmGluHadamardSm100",
        "grouped_gemm_glu_hadamard_wrapper_sm100",
        grouped.glu_hadamard,
        outputs.grouped("c d amax", 0.5),
        "@a, @b, @c, @d, @sfa, @sfb, @padded_offsets, @alpha, @prob, @amax?, @bias?, @hadamard?, acc_dtype=float32,"
        f" {_GROUPED_TUNING}, act_func='swiglu', use_dynamic_sched=False",
        "a*, b*, c*, d*, sfa*, sfb*, padded_offsets, alpha*, prob*, hadamard*?, amax*?, bias*?, current_stream?",
        "a*, b*, sfa*, sfb*, padded_offsets, alpha*, prob*, bias*?, acc_dtype=float32, c_dtype=bfloat16, "
        f"d_dtype=bfloat16, cd_major='n', {_GROUPED_TUNING}, act_func='swiglu', use_dynamic_sched=False, "
        "current_stream?",
    ),
    EntryPoint(
        "GroupedGemmSreluSm100",
        "grouped_gemm_srelu_wrapper_sm100",
        grouped.srelu,
        outputs.grouped("c d d_col amax sfd_row sfd_col"),
        "@a, @b?, @c?, @d?, @sfa?, @sfb?, @padded_offsets?, @alpha?, @d_col?, @bias?, num_experts?, b_shape?, "
        f"b_dtype?, {_QUANTIZED_SAMPLES}, @prob?, acc_dtype=float32, {_GROUPED_TUNING}, discrete_col_sfd=False, "
        "b_major='k', use_dynamic_sched=False",
        f"a*, sfa*, padded_offsets, alpha*, c*, d*, b*?, sfb*?, bias*?, b_ptrs?, sfb_ptrs?, d_col*?, {_QUANTIZED}, "
        "prob*?, current_stream?",
        f"a*, b*?, sfa*?, sfb*?, padded_offsets?, alpha*?, bias*?, {_POINTERS}, prob*?, acc_dtype=float32, "
        f"c_dtype=bfloat16, d_dtype=bfloat16, cd_major='n', {_GROUPED_TUNING}, discrete_col_sfd=False, "
        "use_dynamic_sched=False, current_stream?",
    ),
    EntryPoint(
        "GroupedGemmDswigluSm100",
        "grouped_gemm_dswiglu_wrapper_sm100",
        grouped.dglu,
        outputs.grouped("d_row d_col dprob amax sfd_row sfd_col", 2),
        "@a, @b, @c, @d_row, @d_col, @sfa, @sfb, @padded_offsets, @alpha, @beta, @prob, @dprob, "
        f"{_QUANTIZED_SAMPLES}, acc_dtype=float32, {_GROUPED_TUNING}, discrete_col_sfd=False, epilogue_op?",
        f"a*, b*, c*, d_row*, d_col*, sfa*, sfb*, padded_offsets, alpha*, beta*, prob*, dprob*, {_QUANTIZED}, "
        "current_stream?",
        "a*, b*, c*, sfa*, sfb*, padded_offsets, alpha*, beta*, prob*, norm_const*?, acc_dtype=float32, "
        f"d_dtype=bfloat16, cd_major='n', {_GROUPED_TUNING}, discrete_col_sfd=False, epilogue_op?, current_stream?, "
        "dprob*_buf?, amax*_buf?",
    ),
    EntryPoint(
        "GroupedGemmDgluSm100",
        "grouped_gemm_dglu_wrapper_sm100",
        grouped.dglu,
        _DGLU_OUTPUTS,
        "@a, @c, @d_row, @d_col, @sfa, @padded_offsets, @alpha, @beta, @prob, @dprob, @b?, @sfb?, @dbias?, "
        f"num_experts?, b_shape?, b_dtype?, {_QUANTIZED_SAMPLES}, acc_dtype=float32, {_GROUPED_TUNING}, "
        "discrete_col_sfd=False, act_func='dswiglu', b_major='k', epilogue_op?, use_dynamic_sched=False",
        "a*, c*, d_row*, d_col*, sfa*, padded_offsets, alpha*, beta*, prob*, dprob*, b*?, sfb*?, dbias*?, b_ptrs?, "
        f"sfb_ptrs?, {_QUANTIZED}, current_stream?",
        f"a*, c*, sfa*, padded_offsets, alpha*, beta*, prob*, dprob*, b*?, sfb*?, generate_dbias=False, {_POINTERS},"
        f" acc_dtype=float32, d_dtype=bfloat16, cd_major='n', {_GROUPED_TUNING}, discrete_col_sfd=False, "
        "act_func='dswiglu', epilogue_op?, use_dynamic_sched=False, current_stream?",
    ),
    EntryPoint(
        "DiscreteGroupedGemmDswigluSm100",
        "discrete_grouped_gemm_dswiglu_wrapper_sm100",
        grouped.dglu,
        _DGLU_OUTPUTS,
        "@a, num_experts, b_shape, b_dtype, @c, @d_row, @d_col, @sfa, @padded_offsets, @alpha, @beta, @prob, "
        f"@dprob, @dbias?, {_QUANTIZED_SAMPLES}, acc_dtype=float32, {_GROUPED_TUNING}, discrete_col_sfd=False, "
        "act_func='dswiglu', b_major='k', epilogue_op?, use_dynamic_sched=False",
        "a*, b_ptrs, c*, d_row*, d_col*, sfa*, sfb_ptrs, padded_offsets, alpha*, beta*, prob*, dprob*, dbias*?, "
        f"{_QUANTIZED}, current_stream?",
        "a*, b_ptrs, c*, sfa*, sfb_ptrs, padded_offsets, alpha*, beta*, prob*, dprob*, n, b_dtype, "
        f"generate_dbias=False, norm_const*?, acc_dtype=float32, d_dtype=bfloat16, cd_major='n', {_GROUPED_TUNING}, "
        "discrete_col_sfd=False, act_func='dswiglu', b_major='k', epilogue_op?, use_dynamic_sched=False, "
        "current_stream?",
    ),
    EntryPoint(
        "GroupedGemmDsreluSm100",
        "grouped_gemm_dsrelu_wrapper_sm100",
        grouped.dsrelu,
        outputs.grouped("d_row d_col dprob dbias amax sfd_row sfd_col"),
        "@a, @b?, @c?, @d_row?, @d_col?, @sfa?, @sfb?, @padded_offsets?, @alpha?, @prob?, @dprob?, @dbias?, "
        f"num_experts?, b_shape?, b_dtype?, {_QUANTIZED_SAMPLES}, acc_dtype=float32, {_GROUPED_TUNING}, "
        "discrete_col_sfd=False, b_major='k', use_dynamic_sched=False",
        "a*, c*, d_row*, d_col*, sfa*, padded_offsets, alpha*, prob*, dprob*, b*?, sfb*?, dbias*?, b_ptrs?, "
        f"sfb_ptrs?, {_QUANTIZED}, current_stream?",
        f"a*, b*?, c*?, sfa*?, sfb*?, padded_offsets?, alpha*?, prob*?, dprob*?, generate_dbias=False, {_POINTERS}, "
        f"acc_dtype=float32, d_dtype=bfloat16, cd_major='n', {_GROUPED_TUNING}, discrete_col_sfd=False, "
        "use_dynamic_sched=False, current_stream?",
    ),
    EntryPoint(
        "GroupedGemmWgradSm100",
        "grouped_gemm_wgrad_wrapper_sm100",
        grouped.wgrad,
        outputs.wgrad,
        "@a, @b, @sfa, @sfb, @offsets, @wgrad?, @wgrad_expert?, num_experts?, wgrad_shape?, wgrad_dtype?, "
        f"@global_scale_a?, @global_scale_b?, acc_dtype=float32, {_TILES}, sf_vec_size=16, "
        "accumulate_on_output=False",
        "a*, b*, sfa*, sfb*, offsets*, wgrad*?, wgrad_ptrs?, global_scale_a?, global_scale_b?, current_stream?",
        "a*, b*, sfa*, sfb*, offsets*, output_mode='dense', wgrad*?, wgrad_ptrs?, global_scale_a?, global_scale_b?,"
        f" acc_dtype=float32, wgrad_dtype=bfloat16, {_TILES}, sf_vec_size=16, accumulate_on_output=False, "
        "current_stream?",
    ),
    EntryPoint(
        "RmsNormRhtAmaxSm100",
        "rmsnorm_rht_amax_wrapper_sm100",
        norm.declare,
        norm.allocate,
        "@x, @w, @o, @amax, eps=1e-05, num_threads?, rows_per_cta?",
        "x*, w*, o*, amax*, current_stream?",
        "x*, w*, eps=1e-05, num_threads?, rows_per_cta?, current_stream?",
    ),
    EntryPoint(
        "SdpafwdSm100D256",
        "sdpa_fwd_wrapper_sm100_d256",
        attention.forward,
        attention.allocate_forward,
        "@q, @k, @v, @o, @lse, @cum_seqlen_q?, @cum_seqlen_k?, max_s_q?, max_s_k?, qk_acc_dtype=float32, "
        f"pv_acc_dtype=float32, mma_tiler_mn=(128, 128), {_WINDOW}, scale_output=1.0",
        "q*, k*, v*, o*, lse*, cum_seqlen_q*?, cum_seqlen_k*?, scale_softmax?, scale_output?, current_stream?",
        "q*, k*, v*, cum_seqlen_q*?, cum_seqlen_k*?, max_s_q?, max_s_k?, qk_acc_dtype=float32, "
        f"pv_acc_dtype=float32, mma_tiler_mn=(128, 128), {_WINDOW}, scale_output=1.0, current_stream?",
    ),
    EntryPoint(
        "SdpabwdSm100D256",
        "sdpa_bwd_wrapper_sm100_d256",
        attention.backward,
        attention.allocate_backward,
        "@q, @k, @v, @o, @do, @lse, @dq, @dk, @dv, @cum_seqlen_q?, @cum_seqlen_k?, max_s_q?, max_s_k?, "
        f"acc_dtype=float32, mma_tiler_mn=(128, 128), dkdv_mma_tiler_mn=(128, 64), {_WINDOW}",
        "q*, k*, v*, o*, do*, lse*, dq*, dk*, dv*, cum_seqlen_q*?, cum_seqlen_k*?, scale_softmax?, current_stream?",
        "q*, k*, v*, o*, do*, lse*, cum_seqlen_q*?, cum_seqlen_k*?, max_s_q?, max_s_k?, acc_dtype=float32, "
        f"mma_tiler_mn=(128, 128), dkdv_mma_tiler_mn=(128, 64), {_WINDOW}, current_stream?",
    ),
]
