// Package inspect lets a process's own user, and root, fetch a report from it
// while it runs. The process listens on an abstract Unix socket and reads nothing
// from its clients.
package inspect
