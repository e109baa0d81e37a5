package main

import _ "github.com/ringlane/ringlane/internal/testing/model"
