// Package handover tests graceful restarts with cloudflare/tableflip, which
// passes a listening socket from each process to the next. It is apart from
// package compat so that its test binary, which starts many times, is small.
package handover
