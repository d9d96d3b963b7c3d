stepwell_program(stepwell SOURCES commands.cc json.cc main.cc tables.cc
                          DEPS stepwell_client stepwell_base CLI11::CLI11
                               nlohmann_json::nlohmann_json)
