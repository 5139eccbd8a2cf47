target_sources(seqkern PRIVATE
  attention.cc beam_search.cc boundary.cc ctc.cc linear_cross_entropy.cc longformer.cc matmul.cc objects.cc
  reader.cc softmax.cc)
set_source_files_properties(boundary.cc TARGET_DIRECTORY seqkern
  PROPERTIES COMPILE_DEFINITIONS SEQKERN_VERSION="${PROJECT_VERSION}")
