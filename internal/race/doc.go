// Package race tells the race detector that bytes are sent before they arrive.
//
// The detector cannot see that in shared or registered memory. Package syscall
// does the same for sockets, and programs rely on it: one goroutine sets a field
// and sends a request, and another reads the reply and then the field. Without
// the detector, the calls compile to nothing.
package race
