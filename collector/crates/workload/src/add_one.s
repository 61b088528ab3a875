// The source of the kernel in kernel.rs. A test assembles it for every known GPU, and compares the bytes.
// Each work-item adds 1 to the word that the only argument points to. It has no branch, so it always ends.

.set GENERATION, .amdgcn.gfx_generation_number

.text
.p2align 8
add_one:
  s_load_dwordx2 s[4:5], s[0:1], 0
  v_mov_b32 v0, 0
  v_mov_b32 v1, 1
.if GENERATION < 12
  s_waitcnt lgkmcnt(0)
  global_atomic_add v0, v1, s[4:5]
.else
  s_wait_kmcnt 0
  global_atomic_add_u32 v0, v1, s[4:5] scope:SCOPE_DEV
.endif
  s_endpgm

// A descriptor can hold no condition, so the lines that differ are arguments.
.macro describe first, second, third
.amdhsa_kernel add_one
  .amdhsa_kernarg_size 8
  .amdhsa_user_sgpr_kernarg_segment_ptr 1
  .amdhsa_next_free_vgpr 2
  .amdhsa_next_free_sgpr 6
  \first
  \second
  \third
.end_amdhsa_kernel
.endm

.rodata
.p2align 6
.if GENERATION == 11
  // Some of these GPUs set up a wave of 32 lanes wrongly unless it starts with 16 scalar registers.
  describe ".amdhsa_wavefront_size32 1", ".amdhsa_forward_progress 0", ".amdhsa_user_sgpr_count 15"
.elseif GENERATION >= 10
  describe ".amdhsa_wavefront_size32 1", ".amdhsa_forward_progress 0"
.elseif .amdgcn.gfx_generation_minor > 0 || .amdgcn.gfx_generation_stepping == 10
  // gfx90a and its successors divide their vector registers.
  describe ".amdhsa_accum_offset 4"
.else
  describe
.endif
