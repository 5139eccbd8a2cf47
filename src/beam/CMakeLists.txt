target_sources(seqkern PRIVATE
  arpa.cc arpa_lines.cc beam.cc emissions.cc hotwords.cc language_model.cc search.cc spellings.cc)
