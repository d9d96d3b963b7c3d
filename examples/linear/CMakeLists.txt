stepwell_program(linear-example SOURCES main.cc DEPS stepwell::client)
