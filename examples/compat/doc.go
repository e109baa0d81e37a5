// Package compat tests popular clients and servers on Ringlane. Each test also
// runs on package net, and must have the same outcome there.
package compat
